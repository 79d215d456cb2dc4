"""Loading a model from the hub, a `transformers` folder or one of our own."""

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from mcsd_jax.core.sharding import Axes, Placement
from mcsd_jax.kernels import hardware
from mcsd_jax.loading import quantized, store
from mcsd_jax.loading.adapters import Adapter
from mcsd_jax.loading.drafter_configs import kind_of
from mcsd_jax.loading.end_tokens import with_end_tokens
from mcsd_jax.loading.files import TOKENIZER_FILES, CheckpointError, Files, is_remote, read_json
from mcsd_jax.loading.gguf.config import config_of, generation_config_of
from mcsd_jax.loading.gguf.file import GGUF
from mcsd_jax.loading.gguf.finding import find_gguf, model_files, names_gguf
from mcsd_jax.loading.gguf.tensors import tensors_of
from mcsd_jax.loading.rearranged import as_in_transformers, without_zero_biases
from mcsd_jax.loading.tensors import QUANTIZED, Tensor, open_tensors, stacked
from mcsd_jax.loading.tokenizers import peek_tokenizer
from mcsd_jax.loading.weights import (
    abstract_weights,
    check_fits,
    read_weights,
    rounded_in_turn,
    splittable,
    tensor_names,
)
from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.checkpoint_tensors import match_names
from mcsd_jax.models.families import FAMILIES, describe
from mcsd_jax.models.families.wrappers import QUANTIZATION, text_config
from mcsd_jax.models.layout import Layout, count_parameters, layout
from mcsd_jax.models.params import checked_dtype
from mcsd_jax.models.source import Source
from mcsd_jax.models.stored_names import (
    OUTPUT_LAYER,
    of_text_model,
    with_fused_experts,
    without_towers,
)
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.system.errors import InputError


def load_model(
    name: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "auto",
    revision: str | None = None,
    mesh: Mesh | None = None,
    axes: Axes | None = None,
    replicate: bool = False,
    int8: bool = False,
) -> Transformer:
    """Loads a checkpoint, shard by shard, straight to its devices. Code in a checkpoint never runs.

    The model's `eos_ids` are those of its config, its tokenizer and its chat template.

    Args:
        name: a Hugging Face hub name, a folder of safetensors files, a folder that `save_model` wrote, or a GGUF file,
            by its path or as `"owner/repository:Q4_K_M"`. Quantised weights stay quantised. A LoRA adapter is merged
            into its base. Of a multimodal checkpoint, only the text model is read.
        dtype: the dtype of the arithmetic, and of weights that are not quantised. It is `"float32"`, `"bfloat16"`,
            `"float16"`, or `"auto"` for the fastest on this device that holds the values well.
        revision: a hub branch, tag or commit.
        mesh: splits the model over its axis "model", and batches over its axis "data". An axis "fsdp" splits both.
        axes: for a mesh with other names, such as `{"data": "dp", "fsdp": "fsdp", "model": "tp"}`.
        replicate: copy the weights to every device of the mesh instead of sharding them, as suits a small draft model.
        int8: hold the matrices as int8, in half the memory, and compute in `dtype`. That is a slightly different model.
            A checkpoint that is quantised already stays as it is.

    Raises:
        ValueError: if the checkpoint is missing, damaged, unsupported or too large for the devices.
    """
    checkpoint = Checkpoint.open(name, revision)
    tokenizer = peek_tokenizer(checkpoint.source)
    model = checkpoint.load(dtype, Placement.on(mesh, axes, replicate=replicate), int8=int8)
    return model if tokenizer is None else with_end_tokens(model, tokenizer)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose settings have been read and checked, but not yet its weights.

    Attributes:
        stored: the GGUF file or the Orbax save that has the weights, or None if `files` has them.
        quantization: the settings of quantised weights in `files`.
    """

    source: Source
    architecture: Architecture
    files: Files
    stored: GGUF | store.Saved | None
    adapter: Adapter | None = None
    quantization: Mapping[str, Any] | None = None

    @classmethod
    def open(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Checkpoint":
        """Reads and checks a checkpoint's configs, without downloading its weights unless it is a GGUF file, which
        holds both.
        """
        if names_gguf(name):
            file = GGUF.open(find_gguf(name, revision))
            source = Source.of(
                config_of(file), generation_config_of(file), str(name), str(file.path)
            )
            return cls(source, _described(name, source.config), Files(str(file.path.parent)), file)
        own = None if is_remote(name) else Files.at(name, revision)
        saved = None
        if own is None or (own.is_local and store.holds_save(own.location)):
            saved = store.open_save(name, "model")
            own = Files(str(saved.local_files))
        adapter = Adapter.find(own)
        files = own if adapter is None else adapter.base()
        may_hold_gguf = files.is_local or "gguf" in files.location.lower()
        found = model_files(files) if not files.find("config.json") and may_hold_gguf else []
        if found:
            raise CheckpointError(
                f"{name} holds GGUF files; name one by its type, as in '{name}:Q4_K_M'. It has {', '.join(found)}"
            )
        config = read_json(files.require("config.json"))
        if kind_of(config):
            raise CheckpointError(
                f"{name} is a drafter, and no language model; give it as the draft, or to load_drafter"
            )
        architecture = _described(name, config)
        config = dict(text_config(config))
        if adapter is not None:
            config = adapter.resized(config)
            architecture = _described(name, config)
        quantization = quantized.settings_of(config, files)
        config = {
            setting: value for setting, value in config.items() if setting not in QUANTIZATION
        }
        generation = own.find("generation_config.json") or files.find("generation_config.json")
        home = own if adapter is not None and any(map(own.find, TOKENIZER_FILES)) else files
        location = str(saved.path.parent) if saved else home.location
        source = Source.of(
            config,
            read_json(generation) if generation else None,
            str(name),
            location,
            home.revision,
        )
        return cls(source, architecture, files, saved, adapter, quantization)

    def load(
        self,
        dtype: DTypeLike | None,
        placement: Placement,
        *,
        allow_pickle: bool = False,
        int8: bool = False,
    ) -> Transformer:
        """Reads the weights. A `dtype` of None keeps the stored one. The tokenizer's end tokens are not added here."""
        architecture = self.architecture
        source = self.source
        bits = 8 if int8 else None
        placement = placement.dividing(architecture.divisible_axes)
        needed = layout(architecture)
        if isinstance(saved := self.stored, store.Saved):
            dtype = self._dtype(dtype, str(saved.metadata.get("dtype")), placement)
            check_fits(source.name, needed, dtype, placement, bits=bits)
            like = abstract_weights(needed, dtype, placement)
            weights = (
                rounded_in_turn(saved.one_by_one(like), needed, placement, bits)
                if bits
                else saved.restore(like)
            )
            return Transformer(architecture, weights, source, placement)

        if dtype is not None and not _is_auto(dtype) and not self.stored and not self.quantization:
            # We know the size already, so a model that is too large can fail now, before a long download.
            check_fits(source.name, needed, checked_dtype(dtype), placement, bits=bits)
        tensors = self._tensors(allow_pickle)
        if self.adapter is not None:
            tensors = self.adapter.merge(tensors, architecture, allow_pickle=allow_pickle)
        embedding_name = layout(architecture)["embedding.weight"].pieces[0].name
        embedding = self._names(architecture, tensors)[embedding_name]
        tensors.setdefault(OUTPUT_LAYER, tensors[embedding])
        if architecture.tied_embeddings and not _equal(tensors[embedding], tensors[OUTPUT_LAYER]):
            # The stored output layer differs from the embedding, so we untie them despite the config, as `transformers`
            # does.
            source = dataclasses.replace(
                source, config={**source.config, "tie_word_embeddings": False}
            )
            architecture = describe(source.config)
        tensors = with_fused_experts(tensors, stacked)
        tensors = {
            name: tensors[found] for name, found in self._names(architecture, tensors).items()
        }
        dtype = self._dtype(dtype, _usual_dtype(tensors), placement)
        needed = layout(architecture)
        placement = splittable(placement, needed, tensors)
        return Transformer(
            architecture,
            read_weights(source.name, needed, tensors, dtype, placement, bits=bits),
            source,
            placement,
        )

    def _tensors(self, allow_pickle: bool) -> dict[str, Tensor]:
        if isinstance(self.stored, GGUF):
            return tensors_of(self.stored, self.source.config)
        tensors = without_towers(open_tensors(self.files, allow_pickle=allow_pickle))
        tensors = of_text_model(quantized.with_quantized(tensors, self.quantization, self.files))
        tensors = as_in_transformers(tensors, self.architecture.family)
        return without_zero_biases(
            tensors, tensor_names(layout(self.architecture)), self.source.name
        )

    def _names(self, architecture: Architecture, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        shapes = {
            name: tensor.shape for name, tensor in with_fused_experts(tensors, stacked).items()
        }
        return match_names(architecture, shapes, self.source.name)

    def _dtype(self, asked: DTypeLike | None, stored: str, placement: Placement) -> jnp.dtype:
        return resolve_dtype(
            stored if asked is None else asked, self.architecture, stored, placement
        )


def resolve_dtype(
    asked: DTypeLike, architecture: Architecture, stored: str, placement: Placement
) -> jnp.dtype:
    if _is_auto(asked):
        overflows = FAMILIES[architecture.family].overflows_float16
        asked = hardware.fastest_dtype(
            placement.devices,
            stored,
            count_parameters(layout(architecture)),
            overflows_float16=overflows,
        )
    return checked_dtype(asked)


def draft_placement(needed: Layout, mesh: Mesh | None, axes: Axes | None = None) -> Placement:
    """Places a draft on a mesh: replicated if it is small, which avoids collectives, or sharded from 1.5B parameters
    on.
    """
    return Placement.on(mesh, axes, replicate=count_parameters(needed) < 1.5e9)


def _described(name: str | os.PathLike[str], config: Mapping[str, Any]) -> Architecture:
    try:
        return describe(config)
    except InputError as error:
        raise CheckpointError(f"{name}: {error}") from error


def _usual_dtype(tensors: Mapping[str, Tensor]) -> str:
    """Returns the dtype of most of a checkpoint's matrices.

    For a quantised checkpoint it is always a 16-bit dtype, which lets the kernels use their faster integer matmuls.
    """
    counts = Counter(
        tensor.dtype for tensor in tensors.values() if len(tensor.shape) > 1 and tensor.is_weight
    )
    if QUANTIZED in counts:
        return "float16" if counts["float16"] > counts["bfloat16"] else "bfloat16"
    return max(counts, key=counts.__getitem__, default="float32").replace("float64", "float32")


def _is_auto(dtype: object) -> bool:
    return isinstance(dtype, str) and dtype == "auto"


def _equal(first: Tensor, second: Tensor, rows: int = 4096) -> bool:
    if first is second or first.shape != second.shape:
        return first is second
    parts = (
        (slice(start, min(start + rows, first.shape[0])),)
        for start in range(0, first.shape[0], rows)
    )
    return all(np.array_equal(first.read(part), second.read(part)) for part in parts)
