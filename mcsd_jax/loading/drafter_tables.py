"""Decides whether a drafter holds the embedding and output layer in its files, or borrows the target's.

The config seldom says which. A table in the files may be a copy of the target's, a random one that training never used,
or one that was trained. Only a trained one is worth its memory, and a sample of its rows tells the three apart.
"""

import dataclasses
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mcsd_jax.draft.sources.dflash import DFlash
from mcsd_jax.draft.sources.eagle3 import Eagle3
from mcsd_jax.draft.sources.network import Network, output_layer, target_embeddings
from mcsd_jax.loading.tensors import Tensor
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.system.hosts import to_host

Rows = Float[np.ndarray, "sample width"]

_SAMPLE = 512
_PROBES = 32
# A drafter's embedding or output matrix counts as a mere copy of the target's if each row is within this relative
# error. `_ROUNDING` allows for rounding to 16 bits, and `_QUANTISATION` for a quantised target.
_ROUNDING = 0.01
_QUANTISATION = 0.2


def with_trained_tables(design: Network, tensors: Mapping[str, Tensor], target: Model) -> Network:
    """Decides whether a drafter uses its own embedding and output layer, or borrows the target's.

    It uses its own only if its files hold one that was trained. The result is `design` with those choices recorded.
    """
    if not isinstance(design, Eagle3 | DFlash) or design.target_width != design.architecture.width:
        return design
    embedding = tensors.get("embed_tokens.weight")
    output = tensors.get("lm_head.weight")
    vocab = design.architecture.vocab_size
    width = design.architecture.width
    shared = min(vocab, target.vocab_size)
    tokens = np.linspace(0, shared - 1, min(shared, _SAMPLE)).astype(np.int32)
    # Some trainers change only the mask token's embedding, so the rows that we compare with the target's must include
    # that one.
    if isinstance(design, DFlash) and design.mask_token < shared:
        tokens = np.union1d(tokens, [design.mask_token])
    is_quantized = any(
        not isinstance(each, Array) for each in getattr(target, "weights", {}).values()
    )
    tolerance = _QUANTISATION if is_quantized else _ROUNDING

    if embedding is not None and embedding.shape == (vocab, width) and not design.own_embedding:
        rows = _rows(embedding, tokens)
        theirs = _from_target(
            target, lambda model: target_embeddings(model, jnp.asarray(tokens[None]))
        )
        design = dataclasses.replace(
            design, own_embedding=_was_trained(rows, rows, theirs, tolerance)
        )
    if output is None:
        return dataclasses.replace(design, outputs=None)
    if design.outputs is None and output.shape == (vocab, width):
        # A model does not expose its output layer, so we compare the drafter's with the target's by their logits for a
        # few random hidden states.
        probes = np.random.default_rng(0).standard_normal((_PROBES, width), np.float32)
        rows = _rows(output, tokens)
        theirs = _from_target(
            target, lambda model: output_layer(model, jnp.asarray(probes[None]))[..., tokens]
        )
        if _was_trained(rows, rows @ probes.T, theirs.T, tolerance):
            return dataclasses.replace(design, outputs=vocab)
    return design


def _was_trained(rows: Rows, ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> bool:
    """Returns whether a drafter's embedding or output matrix was trained, rather than being a copy of the target's or
    random noise.

    Args:
        rows: a sample of the table's rows.
        ours, theirs: comparable values from that sample and from the target: either the rows, or the logits that they
            give.
    """
    if not np.isfinite(rows).all():  # The table was allocated and never filled.
        return False
    if ours.shape != theirs.shape:
        return True
    sizes = np.linalg.norm(theirs, axis=1)
    if (np.linalg.norm(ours - theirs, axis=1) <= tolerance * np.maximum(sizes, sizes.mean())).all():
        return False
    resembles_the_targets = np.vdot(ours, theirs) > 0.3 * np.linalg.norm(ours) * np.linalg.norm(
        theirs
    )
    return bool(resembles_the_targets or not _is_noise(rows))


def _is_noise(rows: Rows) -> bool:
    """Returns whether the rows look like a random initialisation.

    A random matrix's largest singular value is near `std * (sqrt(height) + sqrt(width))`, and training raises it.
    """
    std = np.sqrt(np.square(rows).mean())
    return bool(np.linalg.norm(rows, 2) <= 1.2 * std * np.sqrt(rows.shape).sum())


def _rows(table: Tensor, tokens: Int[np.ndarray, "sample"]) -> Rows:
    return np.concatenate([table.read((slice(token, token + 1),)) for token in tokens]).astype(
        np.float32
    )


def _from_target(target: Model, function: Callable[[Model], Array]) -> np.ndarray:
    return np.asarray(to_host(placement_of(target).run(function, target, batch=1))[0], np.float32)
