"""A GGUF file's tensors under `transformers`' names, with what llama.cpp's converter did to them undone."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.loading.gguf import delta_net
from mcsd_jax.loading.gguf.delta_net import Rows
from mcsd_jax.loading.gguf.file import GGUF
from mcsd_jax.loading.gguf.names import renamed, split_name
from mcsd_jax.loading.gguf.rope import DIVISORS, PHI3_DIVISORS
from mcsd_jax.loading.gguf.views import View
from mcsd_jax.loading.rearranged import as_in_transformers
from mcsd_jax.loading.tensors import QUANTIZED, Tensor
from mcsd_jax.models.families import FAMILIES, describe
from mcsd_jax.models.layout import layout

Config = Mapping[str, Any]

# These architectures multiply by `1 + weight` in their norms, and llama.cpp's converter stores that sum.
_NORMS_PLUS_1 = ("gemma2", "gemma3", *delta_net.ARCHITECTURES)
# llama.cpp rotates neighbouring channels as a pair in these architectures, whereas `transformers` pairs channels half a
# head apart. So the converter reordered the rows of their query and key matrices.
_ROTATES_NEIGHBOURS = ("llama", "mistral3", "smollm3")
# llama.cpp lets a file leave out any of these tensors, which then has this value.
_OPTIONAL = {"_proj.bias": 0.0, ".layer_scalar": 1.0, ".e_score_correction_bias": 0.0}


def tensors_of(file: GGUF, config: Config) -> dict[str, Tensor]:
    """Returns the language model's tensors under `transformers`' names. An unknown tensor keeps its GGUF name, so that
    the loader's error can show it.
    """
    if file.holds_only_head:
        raise CheckpointError(
            f"{file.path} holds only a multi-token head; give it as the draft, or to load_drafter"
        )
    in_config = [DIVISORS] if "rope_parameters" in config else []
    if file.architecture == "phi3":
        in_config += PHI3_DIVISORS.values()
    names = (name for name in file.tensors if name not in in_config and not _is_of_head(file, name))
    return _optional_tensors(file, config) | _as_in_transformers(file, config, names)


def head_tensors_of(file: GGUF, config: Config) -> dict[str, Tensor]:
    """Returns the tensors of the file's multi-token heads, named as layers after the model's last."""
    names = [name for name in file.tensors if _is_of_head(file, name)]
    if not names:
        raise CheckpointError(
            f"{file.path} has no multi-token head as llama.cpp's converter writes one; "
            "name the head's own file, as in 'owner/model:mtp-Q8_0', or give load_drafter the original model's name"
        )
    return _as_in_transformers(file, config, names)


def _is_of_head(file: GGUF, name: str) -> bool:
    layer, _, _ = split_name(name)
    return layer in file.head_layers


def _as_in_transformers(file: GGUF, config: Config, names: Iterable[str]) -> dict[str, Tensor]:
    family = FAMILIES[config["model_type"]]
    found: dict[str, Tensor] = {}
    for name, view in _views(file, config, names).items():
        own = renamed(file, family, name, _restored(file, config, name, view))
        if own.keys() & found.keys():
            raise _doubled(file, name)
        found |= own
    return as_in_transformers(found, config["model_type"])


def _doubled(file: GGUF, name: str) -> CheckpointError:
    return CheckpointError(
        f"{file.path} has {name} and another tensor for the same place, which is not supported"
    )


def _views(file: GGUF, config: Config, names: Iterable[str]) -> dict[str, View]:
    """Returns a view of each of these tensors. A fused tensor gives a view for each of its parts."""
    views = {}
    for name in names:
        stored = file.tensors[name]
        layer, module, _ = split_name(name)
        rows = np.arange(stored.shape[-2:][0])
        for part, own_rows in _unfused(file, config, layer, module, rows).items():
            part_name = name.replace(module, part)
            if part_name in views:
                raise _doubled(file, name)
            views[part_name] = View(stored, own_rows)
    return views


def _unfused(
    file: GGUF, config: Config, layer: int | None, module: str, rows: Rows
) -> dict[str, Rows]:
    """Returns which `rows` belong to each module that is fused into this tensor, such as `attn_q` in `attn_qkv`.

    For a tensor that is not fused, the result is `{module: rows}`.
    """
    if layer is None:
        return {module: rows}
    has_delta_nets = file.architecture in delta_net.ARCHITECTURES
    if has_delta_nets and file.is_recurrent(layer):
        return delta_net.unfused(module, rows, config)
    names = FAMILIES[config["model_type"]].names
    stays_fused = names["query"] == names["key"]
    out = file.tensors.get(f"blk.{layer}.attn_output.weight")
    if module == "attn_qkv" and not stays_fused and out is not None:
        # Qwen3.5 stores an output gate beside each query, which doubles the query rows.
        queries = out.shape[-1] * (2 if has_delta_nets else 1)
        keys, values = np.array_split(rows[queries:], 2)
        return {"attn_q": rows[:queries], "attn_k": keys, "attn_v": values}
    return {module: rows}


def _restored(file: GGUF, config: Config, name: str, view: View) -> Tensor:
    """Undoes what llama.cpp's converter did to a tensor's values and their order."""
    layer, module, _ = split_name(name)
    if file.architecture in _ROTATES_NEIGHBOURS and module in ("attn_q", "attn_k"):
        view = view.regrouped((-1, config["head_dim"] // 2, 2, 1))
    if file.architecture == "gptneox" and module == "attn_qkv":
        # The file has all the queries first, and `transformers` has a query, a key and a value for each head in turn.
        heads = config["num_attention_heads"]
        view = view.regrouped((-1, 3, heads, config["hidden_size"] // heads))
    if file.architecture in delta_net.ARCHITECTURES:
        tensor = delta_net.restored(file.architecture, module, view, config)
    else:
        tensor = view.tensor()
    if file.architecture in _NORMS_PLUS_1 and module.endswith("norm") and module != "ssm_norm":
        tensor = tensor.changed(lambda array: array - 1)
    # GPT-2 stores its layers' matrices as `[in, out]`. We transpose floats here; `as_in_transformers` does quantised
    # ones.
    is_float_matrix = len(tensor.shape) == 2 and tensor.dtype != QUANTIZED
    if FAMILIES[config["model_type"]].conv1d and layer is not None and is_float_matrix:
        tensor = tensor.transposed()
    return tensor


def _optional_tensors(file: GGUF, config: Config) -> dict[str, Tensor]:
    """Returns neutral defaults, such as biases of 0, for the tensors that the model needs and that a GGUF file may
    omit.
    """
    if file.architecture == "gpt2":  # llama.cpp requires all of its biases.
        return {}
    pieces = [piece for weight in layout(describe(config)).values() for piece in weight.pieces]
    return {
        piece.name: Tensor(
            piece.stored_shape,
            "float32",
            np.full(piece.stored_shape, value, np.float32).__getitem__,
        )
        for piece in pieces
        for ending, value in _OPTIONAL.items()
        if piece.name.endswith(ending)
    }
