"""Loading a model from the hub, a `transformers` folder or one of our own."""

import dataclasses
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mcsd_jax.checkpoints import store
from mcsd_jax.checkpoints.adapters import Adapter
from mcsd_jax.checkpoints.drafter_configs import kind_of
from mcsd_jax.checkpoints.files import TOKENIZER_FILES, CheckpointError, Files, is_remote, read_json
from mcsd_jax.checkpoints.tensors import Index, Tensor, open_tensors, stacked
from mcsd_jax.core.errors import InputError
from mcsd_jax.core.sharding import Axes, Placement
from mcsd_jax.kernels import hardware
from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families import FAMILIES, describe
from mcsd_jax.models.families.wrappers import text_config
from mcsd_jax.models.layout import OUTPUT_LAYER, Layout, Weight, count_parameters, layout
from mcsd_jax.models.params import assemble, checked_dtype, match_names
from mcsd_jax.models.shrink import as_int8, takes_int8
from mcsd_jax.models.stored_names import of_text_model, with_fused_experts
from mcsd_jax.models.transformer import Source, Transformer


def load_model(
    name: str | os.PathLike[str],
    *,
    dtype: Any = "auto",
    revision: str | None = None,
    mesh: Mesh | None = None,
    axes: Axes | None = None,
    replicate: bool = False,
    int8: bool = False,
) -> Transformer:
    """Load a checkpoint, shard by shard, straight to its devices. Code in a checkpoint never runs.

    Args:
        name: a Hugging Face hub name, a folder of safetensors files, or a folder that `save_model` wrote. A LoRA
            adapter is merged into its base. Of a multimodal checkpoint, only the text model is read.
        dtype: `"float32"`, `"bfloat16"`, `"float16"`, or `"auto"`: the fastest here that holds the values well.
        revision: a hub branch, tag or commit.
        mesh: splits the model over its axis "model", and batches over its axis "data". An axis "fsdp" splits both.
        axes: for a mesh with other names, such as `{"data": "dp", "fsdp": "fsdp", "model": "tp"}`.
        replicate: copy the weights to every device instead, as suits a small draft.
        int8: hold the matrices as int8, in half the memory, and compute in `dtype`. That is a slightly different model.

    Raises:
        ValueError: if the checkpoint is missing, damaged, unsupported or too large for the devices.
    """
    return Checkpoint.open(name, revision).load(dtype, Placement.on(mesh, axes, replicate=replicate), int8=int8)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose settings have been read and checked, but not yet its weights."""

    source: Source
    architecture: Architecture
    files: Files
    saved: store.Saved | None
    adapter: Adapter | None

    @classmethod
    def open(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Checkpoint":
        own, saved = None if is_remote(name) else Files.at(name, revision), None
        if own is None or (own.is_local and store.holds_save(own.location)):
            saved = store.open_save(name, "model")
            own = Files(str(saved.local_files))
        adapter = Adapter.find(own)
        files = own if adapter is None else adapter.base()
        config = read_json(files.require("config.json"))
        if kind_of(config):
            raise CheckpointError(
                f"{name} is a drafter, and no language model; give it as the draft, or to load_drafter"
            )
        try:
            architecture = describe(config := dict(text_config(config)))
        except InputError as error:
            raise CheckpointError(f"{name}: {error}") from error
        generation = own.find("generation_config.json") or files.find("generation_config.json")
        home = own if adapter is not None and any(map(own.find, TOKENIZER_FILES)) else files
        location = str(saved.path.parent) if saved else home.location
        source = Source.of(config, read_json(generation) if generation else None, str(name), location, home.revision)
        return cls(source, architecture, files, saved, adapter)

    def load(self, dtype: Any, placement: Placement, *, allow_pickle: bool = False, int8: bool = False) -> Transformer:
        """Read the weights. A `dtype` of None keeps the one that they are stored in."""
        placement = placement.dividing(self.architecture.divisible_axes)
        if self.saved is not None:
            dtype = self._dtype(dtype, str(self.saved.metadata.get("dtype")), placement)
            check_fits(self.source.name, layout(self.architecture), dtype, placement, int8=int8)
            like = abstract_weights(layout(self.architecture), dtype, placement)
            weights = quantised(self.saved.one_by_one(like), dtype) if int8 else self.saved.restore(like)
            return Transformer(self.architecture, weights, self.source, placement)

        if dtype is not None and not _is_auto(dtype):  # before a long download
            check_fits(self.source.name, layout(self.architecture), checked_dtype(dtype), placement, int8=int8)
        architecture, source = self.architecture, self.source
        tensors = of_text_model(open_tensors(self.files, allow_pickle=allow_pickle))
        embedding = self._names(architecture, tensors)[layout(architecture)["embedding.weight"].pieces[0].name]
        tensors.setdefault(OUTPUT_LAYER, tensors[embedding])
        if self.adapter is not None:
            conv1d = FAMILIES[architecture.family].conv1d
            tensors = self.adapter.merge(tensors, conv1d=conv1d, allow_pickle=allow_pickle)
        if architecture.tied_embeddings and not _equal(tensors[embedding], tensors[OUTPUT_LAYER]):
            # As in transformers, an output layer of its own outweighs the config.
            source = dataclasses.replace(source, config={**source.config, "tie_word_embeddings": False})
            architecture = describe(source.config)
        tensors = with_fused_experts(tensors, stacked)
        tensors = {name: tensors[found] for name, found in self._names(architecture, tensors).items()}
        for name, tensor in tensors.items():
            if not tensor.is_float:
                raise CheckpointError(f"{source.name}: {name} holds {tensor.dtype}; use an unquantised checkpoint")
        stored = Counter(tensor.dtype for tensor in tensors.values() if len(tensor.shape) > 1).most_common(1)[0][0]
        dtype = self._dtype(dtype, stored.replace("float64", "float32"), placement)
        check_fits(source.name, layout(architecture), dtype, placement, int8=int8)
        read = ((path, read_weight(weight, tensors, dtype, placement)) for path, weight in layout(architecture).items())
        return Transformer(architecture, quantised(read, dtype) if int8 else dict(read), source, placement)

    def _names(self, architecture: Architecture, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        shapes = {name: tensor.shape for name, tensor in with_fused_experts(tensors, stacked).items()}
        return match_names(architecture, shapes, self.source.name)

    def _dtype(self, asked: Any, stored: str, placement: Placement) -> jnp.dtype:
        return resolve_dtype(stored if asked is None else asked, self.architecture, stored, placement)


def resolve_dtype(asked: Any, architecture: Architecture, stored: str, placement: Placement) -> jnp.dtype:
    if _is_auto(asked):
        overflows = FAMILIES[architecture.family].overflows_float16
        asked = hardware.fastest_dtype(
            placement.devices, stored, count_parameters(layout(architecture)), overflows_float16=overflows
        )
    return checked_dtype(asked)


def abstract_weights(needed: Layout, dtype: Any, placement: Placement) -> dict[str, Any]:
    """Each weight's shape, dtype and sharding."""
    return {
        path: jax.ShapeDtypeStruct(weight.shape, dtype, sharding=placement.sharding(*weight.axes_on(placement)))
        for path, weight in needed.items()
    }


def quantised(weights: Iterable[tuple[str, jax.Array]], dtype: Any) -> dict[str, jax.Array]:
    """Each weight is done with before the next is read, so that only one is ever held as floats."""
    done = (jax.block_until_ready(as_int8(path, array, dtype)) for path, array in weights)
    return {path: array for each in done for path, array in each.items()}


def bytes_per_device(needed: Layout, dtype: Any, placement: Placement, *, int8: bool = False) -> int:
    return sum(
        math.prod(weight.sharding.shard_shape(weight.shape) if weight.sharding else weight.shape)
        * (1 if int8 and takes_int8(path, weight.ndim) else weight.dtype.itemsize)
        for path, weight in abstract_weights(needed, dtype, placement).items()
    )


def draft_placement(needed: Layout, mesh: Mesh | None, axes: Axes | None = None) -> Placement:
    """A small draft is copied to each device, which saves its collectives. A large one is cheaper to read in parts."""
    return Placement.on(mesh, axes, replicate=count_parameters(needed) < 1.5e9)


def check_fits(name: str, weights: Layout, dtype: jnp.dtype, placement: Placement, *, int8: bool = False) -> None:
    """Raise if a device says that it has too little memory left for its share of the weights."""
    needed = bytes_per_device(weights, dtype, placement, int8=int8)
    for device in hardware.local(placement.devices):
        if (free := hardware.free_memory(device)) is not None and free < needed:
            raise CheckpointError(
                f"{name} needs {needed:,} bytes per device in {'int8' if int8 else dtype}, and {device} has "
                f"{free:,} free; split it over more devices with mesh=, or use a 16-bit dtype or int8 weights"
            )


def _is_auto(dtype: Any) -> bool:
    return isinstance(dtype, str) and dtype == "auto"


def read_weight(weight: Weight, tensors: Mapping[str, Tensor], dtype: jnp.dtype, placement: Placement) -> jax.Array:
    def shard(index: Index | None) -> np.ndarray:
        parts = zip(index or [slice(None)] * len(weight.shape), weight.shape, strict=True)
        bounded = tuple(slice(*part.indices(size)[:2]) for part, size in parts)
        array = _aligned(tuple(part.stop - part.start for part in bounded), dtype)
        array[...] = assemble(weight, bounded, lambda name, wanted: tensors[name].read(wanted), np.stack)
        return array

    sharding = placement.sharding(*weight.axes_on(placement))
    array = jax.make_array_from_callback(weight.shape, sharding, shard) if sharding else jax.device_put(shard(None))
    return array.block_until_ready()  # or host buffers pile up behind the transfers


def _aligned(shape: tuple[int, ...], dtype: jnp.dtype) -> np.ndarray:
    """JAX adopts such an array on a CPU instead of copying it, and so keeps NumPy's huge pages, which read faster."""
    size, alignment = math.prod(shape) * dtype.itemsize, 64
    memory = np.empty(size + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size].view(dtype).reshape(shape)


def _equal(first: Tensor, second: Tensor, rows: int = 4096) -> bool:
    if first is second or first.shape != second.shape:
        return first is second
    parts = ((slice(start, min(start + rows, first.shape[0])),) for start in range(0, first.shape[0], rows))
    return all(np.array_equal(first.read(part), second.read(part)) for part in parts)
