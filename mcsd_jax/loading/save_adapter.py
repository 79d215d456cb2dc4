"""Writing a model's LoRA adapter in PEFT's format."""

import contextlib
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from safetensors.numpy import save_file

from mcsd_jax.loading.files import ADAPTER_CONFIG, CheckpointError, Files, is_remote, read_json
from mcsd_jax.models.families import FAMILIES
from mcsd_jax.models.lora import Site, adaptable
from mcsd_jax.models.transformer import Transformer, require_transformer
from mcsd_jax.system.destinations import require_writable_folder
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.files import write_json
from mcsd_jax.system.hosts import on_first_process, to_host

_WEIGHTS = "adapter_model.safetensors"
# PEFT reads the version to tell how experts' factors are laid out, and this is its first release with the layout that
# we write.
_PEFT_VERSION = "0.19.0"


class _Module(NamedTuple):
    """The LoRA factors `a` and `b`, and their `alpha`, for one of the checkpoint's tensors."""

    a: Float[np.ndarray, "*experts rank in"]
    b: Float[np.ndarray, "*experts out rank"]
    alpha: float

    @property
    def rank(self) -> int:
        return self.b.shape[-1]


def save_adapter(
    model: Transformer,
    folder: str | os.PathLike[str],
    *,
    base: str | os.PathLike[str] | None = None,
) -> None:
    """Writes the model's adapter, without its base, as a folder that PEFT and `load_model` open.

    With several hosts, all of them call this.

    Args:
        folder: a folder on this machine that is new or empty, or that holds an earlier adapter to replace.
        base: the hub name or folder from which to load the base. The default is where the model was loaded from.
    """
    require_transformer(model, "model")
    if not model.adapters:
        raise InputError(
            "the model has no adapter; add one with add_lora. load_model merges any that it reads"
        )
    if is_remote(folder):
        raise CheckpointError(f"{folder} cannot take the adapter; name a folder on this machine")
    revision = model.source.revision if base is None else None
    if base is None and model.source.location is not None:
        base = model.source.name
    base_name = None if base is None else _absolute(base)

    modules = _modules(model)
    if base_name is not None and _is_multimodal(base_name, revision):
        modules = {
            name.replace("model.", "model.language_model.", 1): module
            for name, module in modules.items()
        }
    config = _settings(modules) | {
        "fan_in_fan_out": FAMILIES[model.architecture.family].conv1d,
        "base_model_name_or_path": base_name,
        "revision": revision,
    }
    on_first_process(_write, Path(folder).expanduser(), config, _tensors(modules))


def _modules(model: Transformer) -> dict[str, _Module]:
    """Returns the model's LoRA factors, keyed by the name of the checkpoint's tensor that they adapt.

    One such tensor may hold several of our matrices, as GPT-2's `c_attn` holds queries, keys and values. We then
    concatenate their factors along the rank, which gives the same update as one adapter of a higher rank.
    """
    adapters = model.adapters
    factors = to_host(
        {path: (lora.a.get_value(), lora.b.get_value()) for path, lora in adapters.items()}
    )
    modules: dict[str, _Module] = {}
    for site in adaptable(model.architecture):
        lora = adapters.get(site.path)
        if lora is None or site.piece not in lora.pieces:
            continue
        a, b = (np.asarray(factor)[lora.pieces.index(site.piece)] for factor in factors[site.path])
        module = _Module(a, _in_whole_tensor(b, site), lora.alpha)
        if earlier := modules.get(site.name):
            module = _Module(
                np.concatenate([earlier.a, module.a], axis=-2),
                np.concatenate([earlier.b, module.b], axis=-1),
                earlier.alpha + module.alpha,
            )
        modules[site.name] = module
    return modules


def _in_whole_tensor(
    b: Float[np.ndarray, "*experts out rank"], site: Site
) -> Float[np.ndarray, "*experts all_out rank"]:
    """Pads the LoRA factor `b` to a row for every output of the checkpoint's fused tensor, with zeros for the tensor's
    other matrices.
    """
    piece = site.weight.pieces[site.piece]
    *experts, outputs, rank = b.shape
    rows = piece.start + np.arange(outputs)
    if piece.run:
        span, indices = piece.locate(np.arange(outputs))
        rows = span.start + indices
    whole = np.zeros((*experts, piece.stored_shape[piece.axis], rank), b.dtype)
    whole[..., rows, :] = b
    return whole


def _settings(modules: Mapping[str, _Module]) -> dict[str, object]:
    usual = min(modules.values(), key=lambda module: module.rank)
    unusual = {
        re.escape(name): module for name, module in modules.items() if module.rank != usual.rank
    }
    return {
        "peft_type": "LORA",
        "peft_version": _PEFT_VERSION,
        "task_type": "CAUSAL_LM",
        "r": usual.rank,
        "lora_alpha": usual.alpha,
        "rank_pattern": {pattern: module.rank for pattern, module in unusual.items()},
        "alpha_pattern": {pattern: module.alpha for pattern, module in unusual.items()},
        "target_modules": [name for name, module in modules.items() if module.a.ndim == 2],
        "target_parameters": [name for name, module in modules.items() if module.a.ndim == 3]
        or None,
    }


def _tensors(modules: Mapping[str, _Module]) -> dict[str, np.ndarray]:
    tensors = {}
    for name, (a, b, _) in modules.items():
        wrapper = name
        if a.ndim == 3:
            # PEFT wraps the experts once for each adapted stack, and the wrapper of `down_proj` is the outer one.
            wrapper, _, stack = name.rpartition(".")
            if stack != "down_proj" and f"{wrapper}.down_proj" in modules:
                wrapper += ".base_layer"
            a = a.reshape(-1, a.shape[-1])
            b = np.moveaxis(b, 0, -1).reshape(b.shape[1], -1)
        tensors[f"base_model.model.{wrapper}.lora_A.weight"] = np.ascontiguousarray(a)
        tensors[f"base_model.model.{wrapper}.lora_B.weight"] = np.ascontiguousarray(b)
    return tensors


def _absolute(name: str | os.PathLike[str]) -> str:
    """Returns a hub name as it is, and a path in a form that opens from any working directory."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else str(name)


def _is_multimodal(base: str, revision: str | None) -> bool:
    """Returns whether the base is multimodal. `transformers` then nests its text layers in a wrapper, which changes
    their names.
    """
    # A GGUF file has no config, and holds only the text model.
    with contextlib.suppress(CheckpointError):
        return "text_config" in read_json(Files.at(base, revision).require("config.json"))
    return False


def _write(folder: Path, config: Mapping[str, object], tensors: dict[str, np.ndarray]) -> None:
    """Writes the adapter's two files to a temporary folder first, so that a failed write leaves an earlier adapter
    intact.
    """
    if folder.is_file() or (any(folder.glob("[!.]*")) and not (folder / _WEIGHTS).exists()):
        raise CheckpointError(
            f"{folder} already holds other files; save the adapter to a new or empty folder"
        )
    require_writable_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".adapter-", dir=folder) as scratch:
        save_file(tensors, Path(scratch, _WEIGHTS), {"format": "pt"})
        write_json(Path(scratch, ADAPTER_CONFIG), config)
        for name in (_WEIGHTS, ADAPTER_CONFIG):
            Path(scratch, name).replace(folder / name)
