"""Loading and saving drafters that read the target's hidden states."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from safetensors.numpy import save as as_safetensors

from mcsd_jax.core.subset import Subset
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.sources.dflash import DFlash
from mcsd_jax.draft.sources.eagle3 import Eagle3
from mcsd_jax.draft.sources.network import Network
from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading import quantized, store
from mcsd_jax.loading.drafter_configs import MULTI_TOKEN, OURS, design_of, kind_of, with_overrides
from mcsd_jax.loading.drafter_keys import check_keys
from mcsd_jax.loading.drafter_tables import with_trained_tables
from mcsd_jax.loading.export import check_empty
from mcsd_jax.loading.files import CheckpointError, Files, is_remote, read_json
from mcsd_jax.loading.gguf.file import GGUF
from mcsd_jax.loading.gguf.finding import find_gguf, names_gguf
from mcsd_jax.loading.gguf.tensors import head_tensors_of
from mcsd_jax.loading.load import Checkpoint, draft_placement
from mcsd_jax.loading.rearranged import mlx_convolutions, with_mlx_experts, without_zero_biases
from mcsd_jax.loading.tensors import Tensor, open_tensors, stacked
from mcsd_jax.loading.weights import (
    abstract_weights,
    check_fits,
    read_weights,
    splittable,
    tensor_names,
)
from mcsd_jax.models.families import FAMILIES
from mcsd_jax.models.params import checked_dtype
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.models.scoring import shape_of
from mcsd_jax.models.source import Source
from mcsd_jax.models.stored_names import of_head, with_fused_experts, without_towers
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.system.files import replacing, write_json
from mcsd_jax.system.hosts import on_first_process, to_host

Name = str | os.PathLike[str]

# Prefixes that SpecForge, SGLang, vLLM, TensorRT-LLM or `transformers` give a drafter's tensors, and ours for each.
# `_canonical` applies them in this order.
_RENAMED = {
    "model.": "",
    "midlayer.": "layers.0.",
    "encoder.fc.": "fc.",
    "encoder.output_norm_enc.": "hidden_norm.",
    "aux_norm_low.": "fc_norm.0.",
    "aux_norm_mid.": "fc_norm.1.",
    "aux_norm_high.": "fc_norm.2.",
    "logit_head.": "",
    "markov_w": "markov_head.markov_w",
    "confidence_proj.": "confidence_head.proj.",
    "draft_id_to_target_id": "d2t",
}
_MASK_EMBEDDING = "mask_embedding.pt"
# Tensors that a drafter's files may hold although we do not read them: tables that we take from the target, and what
# only training needs. DSpark's confidence head only shortens a draft, so we may ignore it if the config leaves it off.
_UNUSED = re.compile(
    r"(embed_tokens|lm_head|verifier_norm|verifier_lm_head)\.weight|d2t|t2d|.*rotary_emb\.inv_freq|confidence_head\..*"
)
_IDS = "ids"
_TABLES = "tables"
_ORDERING = "masked_embedding.token_ordering"


def load_drafter(
    name: Name,
    target: Model,
    *,
    dtype: DTypeLike = "auto",
    revision: str | None = None,
    layers: Sequence[int] | None = None,
    rope_theta: float | None = None,
) -> TreeDrafter:
    """Loads an EAGLE-3, DFlash, DFlash 2 or DSpark drafter, or a Gemma 4 assistant, onto the devices of `target`.

    The files say which kind of drafter they hold. Unless the drafter has a trained embedding or output layer of its
    own, it uses the target's, without a copy.

    Args:
        name: a hub name, a folder in a published layout, or one that `train_drafter` or `save_drafter` wrote. `"mtp"`
            means the multi-token head in the target's checkpoint. A language model's name means the multi-token head in
            that checkpoint, and a GGUF file may also hold a head alone.
        dtype: the dtype of the weights, which is the target's by default.
        layers: the target's layers whose inputs the drafter reads, counted from 0. This overrides the config.
        rope_theta: overrides the config's rotary base. Some early trainers ignored the config, and used 10,000.

    Raises:
        ValueError: if the drafter is damaged, has a kind or setting that is not implemented, or is for another target.
    """
    if means_head(name):
        source = getattr(target, "source", None)
        if source is None or source.location is None:
            raise CheckpointError(
                "the target came from no checkpoint; name one that has the multi-token head"
            )
        name = source.location
        revision = source.revision
    if (found := DrafterFiles.find(name, revision)) is None:
        found = DrafterFiles.head_of(Checkpoint.open(name, revision))
    return found.load(found.design(shape_of(target), layers, rope_theta), target, dtype)


def means_head(name: Name) -> bool:
    """Returns whether `name` is "mtp", which asks for the target's multi-token head, and no folder has that name."""
    return name == MULTI_TOKEN and not Path(name).is_dir()


@dataclasses.dataclass(frozen=True)
class DrafterFiles:
    """A drafter whose config has been read, but not yet its weights.

    Attributes:
        saved, gguf: the Orbax save or the GGUF file that has the weights. Both are None if the weights are in `files`.
    """

    name: str
    config: Mapping[str, Any]
    files: Files
    saved: store.Saved | None
    gguf: GGUF | None = None

    @classmethod
    def find(cls, name: Name, revision: str | None = None) -> "DrafterFiles | None":
        """Reads a drafter's config, or returns None if `name` is something else, such as an ordinary language model."""
        if names_gguf(name):
            is_head = GGUF.open(find_gguf(name, revision)).holds_only_head
            return cls.head_of(Checkpoint.open(name, revision)) if is_head else None
        files = None if is_remote(name) else Files.at(name, revision)
        saved = None
        if files is None or (files.is_local and store.holds_save(files.location)):
            if store.kind_of(name) != "drafter":
                return None
            saved = store.open_save(name, "drafter")
            files = Files(str(saved.local_files))
        path = files.require("config.json") if saved else files.find("config.json")
        config = read_json(path) if path else {}
        return cls(str(name), config, files, saved) if kind_of(config) else None

    @classmethod
    def head_of(cls, model: Checkpoint) -> "DrafterFiles":
        name = model.source.name
        if not FAMILIES[model.architecture.family].multi_token_head:
            raise CheckpointError(
                f"{name} is no EAGLE-3 or DFlash drafter, nor a model with a multi-token head; "
                "load a draft model with load_model"
            )
        if isinstance(model.stored, store.Saved):
            raise CheckpointError(
                f"{name} is a saved model, which keeps no multi-token head; give load_drafter the original's name"
            )
        config = {
            **model.source.config,
            "quantization_config": model.quantization,
            OURS: {"kind": MULTI_TOKEN},
        }
        return cls(f"{name}'s multi-token head", config, model.files, None, model.stored)

    def design(
        self, target: Mapping[str, int], layers: Sequence[int] | None, rope_theta: float | None
    ) -> Network:
        """Returns the drafter without its weights. `target` holds the target's sizes, from `shape_of`."""
        config = with_overrides(self.config, layers, rope_theta=rope_theta)
        try:
            design = design_of(config, **target)
            # The keys of a drafter that we saved were checked when it was first loaded.
            if self.saved is None:
                check_keys(config, str(kind_of(config)))
        except InputError as error:
            raise CheckpointError(f"{self.name}: {error}") from None
        return dataclasses.replace(design, source=Source(config, name=self.name))

    def load(self, design: Network, target: Model, dtype: DTypeLike) -> TreeDrafter:
        auto = isinstance(dtype, str) and dtype == "auto"
        dtype = checked_dtype(getattr(target, "dtype", "float32") if auto else dtype)
        design.check_fits(target)
        design, ids = (
            self._restored(self.saved, design, target, dtype)
            if self.saved
            else self._read(design, target, dtype)
        )
        return TreeDrafter(
            dataclasses.replace(
                design, subset=None if ids is None else Subset.of(ids, target.vocab_size)
            )
        )

    def _restored(
        self, saved: store.Saved, design: Network, target: Model, dtype: jnp.dtype
    ) -> tuple[Network, np.ndarray | None]:
        """Reads a drafter that we saved. Also returns the ids of the tokens that it can draft, or None if it can
        draft all.
        """
        like_ids = (
            {_IDS: jax.ShapeDtypeStruct((design.outputs,), jnp.int32)}
            if saved.metadata.get(_IDS)
            else {}
        )
        design = beside(dataclasses.replace(design, **saved.metadata.get(_TABLES, {})), target)
        check_fits(self.name, design.layout(), dtype, design.placement)
        weights = saved.restore(
            abstract_weights(design.layout(), dtype, design.placement) | like_ids
        )
        ids = np.asarray(weights.pop(_IDS)) if like_ids else None
        return dataclasses.replace(design, weights=weights), ids

    def _read(
        self, design: Network, target: Model, dtype: jnp.dtype
    ) -> tuple[Network, np.ndarray | None]:
        """Reads a published drafter. Also returns the ids of the tokens that it can draft, or None if it can draft
        all.
        """
        if isinstance(design, DFlash) and self.files.find(_MASK_EMBEDDING):
            raise CheckpointError(
                f"{self.name} embeds its mask token with {_MASK_EMBEDDING}, which is not implemented; use another draft"
            )
        tensors = without_zero_biases(
            self._tensors(), set(map(_canonical, tensor_names(design.layout()))), self.name
        )
        if getattr(design, "clusters", 0):
            ids: np.ndarray | None = self._ordering(tensors.pop(_ORDERING, None), target.vocab_size)
        else:
            ids = self._ids(design, tensors.get("d2t"), target.vocab_size)
        design = beside(with_trained_tables(design, tensors, target), target)
        needed = design.layout()
        found = self._matched(design, tensors)
        placement = splittable(design.placement, needed, found)
        weights = read_weights(self.name, needed, found, dtype, placement)
        return dataclasses.replace(design, weights=weights, placement=placement), ids

    def _tensors(self) -> dict[str, Tensor]:
        if self.gguf is None:
            tensors = without_towers(open_tensors(self.files, allow_pickle=True))
            tensors = quantized.with_quantized(
                tensors, quantized.settings_of(self.config, self.files), self.files
            )
        else:
            tensors = head_tensors_of(self.gguf, self.config)
        if kind_of(self.config) == MULTI_TOKEN:
            # We refuse MLX checkpoints: MLX's own converters drop the head, and others disagree on whether to add 1 to
            # its norms.
            if mlx_convolutions(tensors):
                raise CheckpointError(
                    f"{self.name} cannot be read from an MLX checkpoint; give load_drafter the original model's name"
                )
            tensors = of_head(tensors)
            if not tensors:
                raise CheckpointError(
                    f"{self.name} is not in its files, as after many fine-tunes; use another draft"
                )
        # If a tensor is stored under two spellings, we sort the canonical one last so that it wins, as it does in
        # SpecForge.
        in_turn = sorted(tensors, key=lambda name: name == _canonical(name))
        return with_fused_experts(
            with_mlx_experts({_canonical(name): tensors[name] for name in in_turn}), stacked
        )

    def _ordering(self, stored: Tensor | None, vocab_size: int) -> np.ndarray:
        ids = np.zeros(0) if stored is None else stored.read((slice(None),))
        if not np.array_equal(np.sort(ids), np.arange(vocab_size)):
            raise CheckpointError(
                f"{self.name} needs {_ORDERING}, with each of the target's tokens once"
            )
        return ids

    def _matched(self, design: Network, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the checkpoint's tensors that `design` needs, by name. Raises if one is missing or has the wrong
        shape, or if the checkpoint has an unexpected one.
        """
        found = {}
        for piece in (piece for weight in design.layout().values() for piece in weight.pieces):
            name = _canonical(piece.name)
            tensor = tensors.get(name)
            if tensor is None:
                raise CheckpointError(
                    f"{self.name} has no tensor {name!r}, which its config needs; is it complete?"
                )
            if tensor.shape != piece.stored_shape:
                raise CheckpointError(
                    f"{self.name}: {name!r} has shape {tensor.shape}, but its config needs {piece.stored_shape}"
                )
            found[piece.name] = tensor
        unread = tensors.keys() - map(_canonical, found)
        if spare := sorted(name for name in unread if not _UNUSED.fullmatch(name)):
            raise CheckpointError(
                f"{self.name} is a variant that is not implemented: it has the tensor {spare[0]!r}"
            )
        return found

    def _ids(self, design: Network, offsets: Tensor | None, vocab_size: int) -> np.ndarray | None:
        """Returns the target's token id for each row of the drafter's output layer, or None if the rows are the whole
        vocabulary in order.
        """
        if design.outputs is None or (
            offsets is None and design.outputs == design.architecture.vocab_size
        ):
            return None
        if offsets is None or offsets.shape != (design.outputs,):
            raise CheckpointError(
                f"{self.name} drafts {design.outputs} of the target's tokens, but has no d2t of that size to say which"
            )
        ids = np.arange(design.outputs) + offsets.read((slice(None),)).astype(np.int64)
        if (
            design.outputs == design.architecture.vocab_size
            and (ids == np.arange(design.outputs)).all()
        ):
            return None
        if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < len(ids):
            raise CheckpointError(
                f"{self.name}: its d2t names a token twice, or one that the target does not have"
            )
        return ids


def beside(design: Network, target: Model) -> Network:
    """Places a drafter that has no weights yet on the target's mesh, as a draft model of its size would be placed."""
    theirs = placement_of(target)
    axes = (
        None
        if theirs.mesh is None
        else {"data": theirs.data, "fsdp": theirs.fsdp, "model": theirs.model}
    )
    return design.placed(draft_placement(design.layout(), theirs.mesh, axes))


def save_drafter(drafter: TreeDrafter, folder: Name, *, format: str = "orbax") -> None:
    """Writes a folder that `load_drafter` reads. With several hosts, all of them call this.

    Args:
        format: `"orbax"` replaces an earlier save in one step, and may go to a bucket. `"specforge"` is the layout of
            SpecForge's EAGLE-3 drafters, for other libraries, and needs a new or empty folder.
    """
    network = getattr(drafter, "expander", None)
    if not isinstance(network, Network):
        raise InputTypeError(
            f"drafter must come from load_drafter or train_drafter, got a {type(drafter).__name__}"
        )
    if any(isinstance(weight, Quantized | tuple) for weight in network.weights.values()):
        raise InputError(
            "a quantised drafter cannot be saved; keep the checkpoint that it came from"
        )
    if format == "specforge":
        return _export(check_exportable(network, folder), folder)
    if format != "orbax":
        raise InputError(f"format must be orbax or specforge, got {format!r}")
    config = {
        **network.source.config,
        OURS: {**network.source.config.get(OURS, {}), "layers": list(network.layers)},
    }
    arrays = dict(network.weights) | ({} if network.subset is None else {_IDS: network.subset.ids})
    metadata: dict[str, object] = {"dtype": network.dtype.name, _IDS: network.subset is not None}
    metadata[_TABLES] = {"own_embedding": network.own_embedding, "outputs": network.outputs}
    return store.save(
        folder, "drafter", arrays, metadata, lambda path: write_json(path / "config.json", config)
    )


def check_exportable(network: Network, folder: Name) -> Eagle3:
    """Returns the network if it can be exported in SpecForge's format to `folder`, and raises otherwise."""
    if (
        not isinstance(network, Eagle3)
        or len(network.layers) != 3
        or len(network.architecture.layers) != 1
    ):
        raise InputError(
            "SpecForge's layout holds an EAGLE-3 drafter of one layer, which reads three of the target's"
        )
    other_norms = network.norm_before_fc or network.norm_before_residual or network.norm_output
    if (
        other_norms
        or network.architecture.family != "llama"
        or "rope_theta" in network.source.config.get(OURS, {})
    ):
        raise InputError(
            "SpecForge's class would misread this drafter's norms or positions; save it as orbax"
        )
    if network.outputs is None:
        raise InputError(
            "SpecForge's layout needs an output layer, and this drafter borrows one; save it as orbax"
        )
    check_empty(folder)
    return network


def _export(network: Eagle3, folder: Name) -> None:
    weights = to_host(network.weights)
    vocab = network.architecture.vocab_size
    tensors = {}
    for path, weight in network.layout().items():
        for index, piece in enumerate(weight.pieces):
            name = _canonical(piece.name).replace("layers.0.", "midlayer.")
            tensors[name] = weights[path][index] if len(weight.pieces) > 1 else weights[path]
    ids = (
        np.arange(network.outputs or vocab)
        if network.subset is None
        else np.asarray(network.subset.ids, np.int64)
    )
    tensors |= {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(vocab), ids)}
    given = network.source.config
    config = {
        name: value
        for name, value in (given.get("transformer_layer_config") or given).items()
        if name != "norm_output"
    }
    config |= {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": len(ids),
        "target_hidden_size": network.target_width,
        "fc_norm": network.fc_norm,
        "eagle_config": {
            "eagle_aux_hidden_state_layer_ids": [layer - 1 for layer in network.layers]
        },
        OURS: {**given.get(OURS, {}), "layers": list(network.layers)},
    }

    def write(path: Path) -> None:
        with replacing(path / "model.safetensors") as file:
            file.write(as_safetensors(tensors, {"format": "pt"}))
        write_json(path / "config.json", config)

    on_first_process(write, Path(folder).expanduser())


def _canonical(name: str) -> str:
    for theirs, ours in _RENAMED.items():
        name = ours + name.removeprefix(theirs) if name.startswith(theirs) else name
    # DFlash 2's published codebooks have no ".weight" in their names, but a trainer's saves do.
    return name.replace("_codebook.weight", "_codebook")
