"""Renames the tensors of published checkpoints to the names in `transformers`' text models, which `layout` expects."""

import collections
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol, TypeVar

from mcsd_jax.system.errors import InputError


class _HasShape(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


Held = TypeVar("Held")
Shaped = TypeVar("Shaped", bound=_HasShape)

OUTPUT_LAYER = "lm_head.weight"
_HEAD_PREFIX = "mtp."  # In Qwen's checkpoints, a multi-token head's tensors begin with this.
# DeepSeek and GLM store a multi-token prediction (MTP) head as an extra layer, which this pattern recognises by its
# `eh_proj`. `_HEAD_NAMES` maps the tensors that an ordinary layer lacks to Qwen's names for them.
_HEAD_LAYER = re.compile(r"((?:model\.)?layers\.(\d+)\.)eh_proj\.weight")
_HEAD_NAMES = {
    "enorm.weight": "pre_fc_norm_embedding.weight",
    "hnorm.weight": "pre_fc_norm_hidden.weight",
    "eh_proj.weight": "fc.weight",
    "shared_head.norm.weight": "norm.weight",
    "shared_head.head.weight": OUTPUT_LAYER,
    "embed_tokens.weight": "embed_tokens.weight",
}
_WRAPPED = re.compile(r"(model\.)?language_model\.(model\.)?")
# The parts that only read images or sound have names like `vision_tower`, `model.visual` or `embed_audio`.
_TOWER = re.compile(
    r"(model\.)?(language_model\.)?\w*(vision|visual|image|video|audio|multi_?modal|projector)\w*(\.|$)"
)
_EXPERT = re.compile(
    r"(?P<stack>.*\.experts)\.(?P<number>\d+)\.(?P<matrix>(gate|up|down)_proj|w[123])\.weight"
)
_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def without_towers(tensors: Mapping[str, Held]) -> dict[str, Held]:
    """Drops the image and audio tensors of a multimodal checkpoint. A text-only checkpoint keeps all of its tensors."""
    is_wrapped = any(map(_WRAPPED.match, tensors))
    return {
        name: tensor for name, tensor in tensors.items() if not (is_wrapped and _TOWER.match(name))
    }


def of_text_model(tensors: Mapping[str, Held]) -> dict[str, Held]:
    """Returns only the text model's tensors, with any prefix such as `language_model.` removed from their names.

    Vision and audio towers and multi-token prediction (MTP) heads are dropped.
    """
    heads = (_HEAD_PREFIX, f"model.{_HEAD_PREFIX}", *_head_layers(tensors))
    found: dict[str, Held] = {}
    for stored, tensor in without_towers(tensors).items():
        name = stored
        if prefix := _WRAPPED.match(stored):
            name = stored[prefix.end() :]
            name = name if name.startswith("lm_head.") else f"model.{name}"
        if name.startswith(heads):
            continue
        name = re.sub(r"^embed_out\.", "lm_head.", name).replace(".block_sparse_moe.", ".mlp.")
        if name in found and name != OUTPUT_LAYER:
            raise InputError(
                f"the tensor {name!r} is stored twice, once as {stored!r}; remove the one that is stale"
            )
        found[name] = tensor
    return found


def of_head(tensors: Mapping[str, Held]) -> dict[str, Held]:
    """Returns the tensors of a checkpoint's first multi-token prediction head, under Qwen's names without `mtp.`."""
    prefix = next(iter(_head_layers(tensors)), _HEAD_PREFIX)
    own = {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }
    if prefix == _HEAD_PREFIX:
        return own
    return {_HEAD_NAMES.get(name, f"layers.0.{name}"): tensor for name, tensor in own.items()}


def _head_layers(names: Iterable[str]) -> list[str]:
    """Returns the prefix, such as `model.layers.61.`, of each multi-token prediction head's layer, in order."""
    matches = filter(None, map(_HEAD_LAYER.fullmatch, names))
    return [match[1] for match in sorted(matches, key=lambda match: int(match[2]))]


def with_fused_experts(
    tensors: Mapping[str, Shaped], fuse: Callable[[list[list[Shaped]]], Shaped]
) -> dict[str, Shaped]:
    """Replaces the tensors of separate experts with the stacked `gate_up_proj` and `down_proj` that `transformers` has.

    Args:
        fuse: takes a list of matrices for each expert, concatenates each list by rows, and stacks the results.
    """
    found: dict[str, Shaped] = {}
    stacks: dict[str, dict[tuple[int, str], Shaped]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        if part := _EXPERT.fullmatch(name):
            matrix = _MIXTRAL.get(part["matrix"], part["matrix"])
            stacks[part["stack"]][int(part["number"]), matrix] = tensor
        else:
            found[name] = tensor
    for stack, parts in stacks.items():
        for name, matrices in _FUSED.items():
            keys = [
                [(number, matrix) for matrix in matrices] for number in range(max(parts)[0] + 1)
            ]
            for key in (key for expert in keys for key in expert):
                if key not in parts or parts[key].shape != parts[keys[0][0]].shape:
                    raise InputError(
                        f"the tensor {stack}.{key[0]}.{key[1]} is missing or misshapen; is it complete?"
                    )
            found[f"{stack}.{name}"] = fuse([[parts[key] for key in expert] for expert in keys])
    return found
