"""Keeps a draft up to date while its target is being trained, as in reinforcement learning.

The draft learns from the rollouts that the target's training generates anyway.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Int, PyTree

from mcsd_jax.core.arrays import require_positive, standard_promotion, whole_number
from mcsd_jax.decode.result import Result
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.sources.dflash import DFlash
from mcsd_jax.lab.train import loop
from mcsd_jax.lab.train.distill import DIVERGENCES, divergences
from mcsd_jax.lab.train.first_weights import output_rows
from mcsd_jax.lab.train.unrolled import Batch, Trainable, mean_loss, score
from mcsd_jax.models.protocol import Model, placement_of, require_model
from mcsd_jax.models.scoring import hidden_states
from mcsd_jax.system.errors import InputTypeError

Draft = TypeVar("Draft")

_LEVELS = 3  # The loss of EAGLE-3 or of a multi-token head covers this many levels of a tree.
# DFlash runs a whole block of tokens for each position that it drafts from. To bound the cost, it trains on at
# most this many positions of each answer.
_MAX_BLOCKS = 64


@standard_promotion()
def refresh_draft(
    target: Model,
    draft: Draft,
    rollouts: Result,
    *,
    epochs: int = 1,
    rows_per_step: int = 4,
    learning_rate: float = 5e-5,
) -> Draft:
    """Returns the draft after a little training towards `target`, along the answers in `rollouts`.

    This is a pure function, which also works inside `jit`. It trains in float32, and returns the shapes, dtypes and
    placement that it was given, so nothing is compiled again.

    Args:
        draft: a draft model, a multi-token head, or an EAGLE-3, DFlash, DFlash 2 or DSpark drafter.
        rollouts: what `generate` returned. Only its `sequences` and `answer_mask` are read.
        rows_per_step: answers in each step, per data-parallel shard of the mesh.
    """
    require_model(target, "target")
    network = getattr(draft, "expander", None)
    if not isinstance(network, Trainable) and not isinstance(draft, Model):
        raise InputTypeError(
            f"draft must be a model or an EAGLE-3, DFlash or multi-token drafter, got {type(network or draft).__name__}"
        )
    if network is not None:
        network.check_fits(target)
    weights = draft if network is None else network.weights
    if not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(weights)):
        raise InputTypeError(
            "a quantised draft cannot be trained; refresh the original, and quantise that again"
        )
    if not hasattr(rollouts, "answer_mask"):
        raise InputTypeError(
            f"rollouts must be the Result of generate, got a {type(rollouts).__name__}"
        )
    require_positive(learning_rate, "learning_rate")
    size = whole_number(rows_per_step, "rows_per_step", least=1) * placement_of(target).data_ways
    count = len(rollouts.sequences)
    steps = whole_number(epochs, "epochs", least=1) * math.ceil(count / size)
    order = np.stack(
        [loop.shuffled(count, min(size, count), step, seed=0) for step in range(steps)]
    )
    trained = _trained(
        weights, target, network, rollouts.sequences, rollouts.answer_mask, order, learning_rate
    )
    trained = jax.tree.map(_placed_like, weights, trained)
    return (
        trained
        if network is None
        else cast(Draft, TreeDrafter(dataclasses.replace(network, weights=trained)))
    )


def _placed_like(old: Array, new: Array) -> Array:
    """Returns `new` with the sharding of `old`, if `old` is committed to devices.

    Inside `jit`, `new` is returned as it is.
    """
    is_placed = not isinstance(old, jax.core.Tracer) and getattr(old, "committed", False)
    return jax.device_put(new, old.sharding) if is_placed else new


@functools.partial(jax.jit, static_argnames="learning_rate")
def _trained(
    weights: PyTree,
    target: Model,
    network: Trainable | None,
    sequences: Int[Array, "batch width"],
    answered: Bool[Array, "batch width"],
    order: Int[Array, "steps rows"],
    learning_rate: float,
) -> PyTree:
    """Runs all the training steps in one program, and returns the new `weights` in their original dtypes.

    Row i of `order` has the indices of the sequences for step i. `network` is None for a draft model.
    """
    optimizer = loop.adamw(learning_rate, len(order))
    loss_of = _model_loss if network is None else _drafter_loss(target, network)

    def on_rows(
        weights: PyTree, target: Model, sequences: Array, answered: Array, rows: Array
    ) -> Array:
        given = placement_of(target).constrain((sequences[rows], answered[rows]), "batch")
        return loss_of(weights, target, *given)[None]

    def step(
        carried: tuple[PyTree, optax.OptState], rows: Array
    ) -> tuple[tuple[PyTree, optax.OptState], None]:
        def loss(weights: PyTree) -> Array:
            return (
                placement_of(target)
                .run(on_rows, weights, target, sequences, answered, rows, batch=1)
                .sum()
            )

        weights, state = carried
        updates, state = optimizer.update(jax.grad(loss)(weights), state, weights)
        return (optax.apply_updates(weights, updates), state), None

    start = jax.tree.map(lambda array: array.astype(jnp.float32), weights)
    (trained, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), order)
    return jax.tree.map(lambda new, old: new.astype(old.dtype), trained, weights)


def _model_loss(draft: Model, target: Model, sequences: Array, answered: Array) -> Array:
    """Returns a draft model's mean KL divergence from the target, over the tokens that `answered` marks."""
    states = (hidden_states(model, sequences)[:, :-1] for model in (target, draft))
    values = divergences(DIVERGENCES["kl"], target, draft, *states)
    return jnp.where(answered[:, 1:], values, 0).sum() / answered.sum().clip(1)


def _drafter_loss(target: Model, network: Trainable) -> Callable[..., Array]:
    """Returns the loss function of a drafter that reads the target's hidden states.

    It takes the same arguments as `_model_loss`, with the drafter's weights first.
    """
    levels = network.most_depth if isinstance(network, DFlash) else _LEVELS
    ids = jnp.arange(target.vocab_size) if network.subset is None else network.subset.ids
    rows = output_rows(target, ids, jnp.eye(network.target_width)[None])

    def loss(weights: dict[str, Array], target: Model, sequences: Array, answered: Array) -> Array:
        starts = answered.argmax(1)
        counts = answered.sum(1)
        offsets = jnp.arange(sequences.shape[1])
        # If an answer has more positions than `_MAX_BLOCKS`, the positions to draft from are spread evenly over
        # it.
        if isinstance(network, DFlash) and len(offsets) > _MAX_BLOCKS:
            offsets = jnp.arange(_MAX_BLOCKS) * counts.clip(_MAX_BLOCKS)[:, None] // _MAX_BLOCKS
        roots = (starts - 2).clip(0)[:, None] + offsets
        batch = Batch(sequences.clip(0), starts + counts, roots)
        return mean_loss(
            score(dataclasses.replace(network, weights=weights), target, rows, batch, levels)
        )

    return loss
