"""LoRA adapters, as PEFT saves them, merged into their base's tensors as those are read."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mcsd_jax.loading.files import ADAPTER_CONFIG, CheckpointError, Files, read_json
from mcsd_jax.loading.tensors import QUANTIZED, Index, Tensor, open_tensors
from mcsd_jax.models.stored_names import of_text_model

# With any of these, the adapted model is not the base plus two factors.
_UNSUPPORTED = ("use_dora", "use_qalora", "layer_replication", "alora_invocation_tokens", "trainable_token_indices")
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # other ways to begin rewrite its weights
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?A(\.weight)?")


@dataclasses.dataclass(frozen=True)
class Adapter:
    files: Files
    settings: Mapping[str, Any]

    @classmethod
    def find(cls, files: Files) -> "Adapter | None":
        if (path := files.find(ADAPTER_CONFIG)) is None:
            return None
        settings = read_json(path)
        faults = [name for name in _UNSUPPORTED if settings.get(name)]
        faults += ["peft_type"] * (settings.get("peft_type") != "LORA")
        faults += ["init_lora_weights"] * (settings.get("init_lora_weights") not in _KEEP_THE_BASE)
        if faults:
            raise CheckpointError(
                f"{files.location} is an adapter with {faults[0]} {settings.get(faults[0])!r}, and only plain LoRA is "
                "supported; merge it with PEFT's merge_and_unload, and load the result"
            )
        return cls(files, settings)

    def base(self) -> Files:
        """The model beside the adapter, or else the one that it names."""
        if self.files.find("config.json"):
            return self.files
        name = self.settings.get("base_model_name_or_path") or ""
        try:
            return Files.at(name, self.settings.get("revision"))
        except CheckpointError as error:
            raise CheckpointError(
                f"{self.files.location} is an adapter for {name!r}, its base_model_name_or_path, but {error}"
            ) from None

    def merge(self, base: Mapping[str, Tensor], *, conv1d: bool, allow_pickle: bool) -> dict[str, Tensor]:
        """The adapted model's tensors. With `conv1d`, the layers' matrices are stored `[in, out]`."""
        stored = open_tensors(self.files, allow_pickle=allow_pickle, adapter=True)
        own = {name.removeprefix("base_model.model.").replace(".base_layer.", "."): t for name, t in stored.items()}
        written, own, merged = of_text_model({name: name for name in own}), of_text_model(own), dict(base)

        def in_base(name: str) -> str:
            spellings = name, name.partition(".")[2]  # a checkpoint of the bare network lacks the first part
            if (found := next((each for each in spellings if each in base), None)) is None:
                raise CheckpointError(f"{self.files.location} adapts {name!r}, which its base does not have")
            return found

        for name in [name for name in own if ".lora_" not in name]:  # trained whole
            merged[in_base(name)] = own.pop(name)
        for found in filter(None, map(_FACTOR.fullmatch, list(own))):
            module, down = found["module"], own.pop(found[0])
            if (up := own.pop(re.sub(r"A(\.weight)?$", r"B\1", found[0]), None)) is None:
                raise CheckpointError(f"{self.files.location} has {found[0]!r} without its other factor")
            name, transposed = in_base(f"{module}.weight"), bool(found["embedding"]) or (conv1d and "." in module)
            if (up.shape[0], down.shape[1]) != merged[name].shape[:: -1 if transposed else 1]:
                raise CheckpointError(f"{self.files.location}: the factors of {module!r} do not fit its base's shape")
            scale = self._scale(
                written[found[0]].rpartition(".lora_")[0], down.shape[0]
            )  # patterns name PEFT's modules
            merged[name] = _adapted(merged[name], up, down, scale, transposed)
        if own:
            raise CheckpointError(f"{self.files.location} has {min(own)!r}, which is no part of plain LoRA")
        return merged

    def _scale(self, module: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        special = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(special, self.settings.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)


def _adapted(weight: Tensor, up: Tensor, down: Tensor, scale: float, transposed: bool) -> Tensor:
    def read(index: Index) -> np.ndarray:
        rows, columns = (*index, slice(0, weight.shape[1]))[:2][:: -1 if transposed else 1]
        rank = slice(0, down.shape[0])
        change = up.read((rows, rank)).astype(np.float32) @ down.read((rank, columns)).astype(np.float32)
        return weight.read(index).astype(np.float32) + scale * (change.T if transposed else change)

    # Rounding the sum would lose most of the change, so a quantised matrix that is adapted is held as floats.
    return Tensor(weight.shape, up.dtype if weight.dtype == QUANTIZED else weight.dtype, read)
