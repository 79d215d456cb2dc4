"""A training loop that can be killed at any point, and goes on from its last save."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree
from tqdm.auto import tqdm

from mcsd_jax.loading import store
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import agreed
from mcsd_jax.system.timing import Stopwatch

Trained = TypeVar("Trained")

SAVE_EVERY_SECONDS = 120.0


def adamw(
    learning_rate: float, steps: int, weight_decay: float = 0.0
) -> optax.GradientTransformation:
    """Returns AdamW with a short warm-up, a cosine decay and clipped gradients."""
    warm_up = steps // 20
    schedule = optax.warmup_cosine_decay_schedule(
        learning_rate / (warm_up + 1), learning_rate, warm_up, steps
    )
    return optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=weight_decay)
    )


def shuffled(count: int, size: int, step: int, seed: int) -> np.ndarray:
    """Returns the indices of the `size` items, out of `count`, that a training `step` uses.

    Each epoch covers all the items in a new random order, and its last step wraps around to fill the batch.
    """
    steps_per_epoch = math.ceil(count / size)
    epoch, number = divmod(step, steps_per_epoch)
    order = np.random.default_rng([seed, epoch]).permutation(count)
    return np.resize(order, (steps_per_epoch, size))[number]


def fit(
    initial: Trained,
    loss: Callable[..., jax.Array],
    optimizer: optax.GradientTransformation,
    batch_at: Callable[[int], tuple[PyTree, ...]],
    *,
    steps: int,
    folder: Path,
    progress: bool,
) -> Trained:
    """Minimises `loss(weights, *batch_at(step))`, starting from the weights `initial`, and returns the trained weights.

    Checkpoints go to `folder`, and a later call resumes from there. `batch_at` must depend only on the step, so
    that a resumed run gives the same result.
    """
    # The weights are copied because `update` donates its inputs, which would invalidate the caller's arrays.
    initial = jax.tree.map(jnp.copy, initial)
    leaves, structure = jax.tree.flatten((initial, optimizer.init(initial)))
    # This describes the arrays to save and restore. Empty ones are left out, since Orbax cannot store them. An
    # array that is not committed to a device is restored without a sharding, so that JAX can still move it onto a
    # mesh.
    stored_shapes = {
        str(index): jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=leaf.sharding if leaf.committed else None
        )
        for index, leaf in enumerate(leaves)
        if leaf.size
    }
    done = 0
    if store.holds_save(folder):
        saved = store.open_save(folder, "training")
        restored = saved.restore(stored_shapes)
        done = saved.metadata["step"]
        leaves = [restored.get(str(index), leaf) for index, leaf in enumerate(leaves)]

    @functools.partial(jax.jit, donate_argnums=0)
    def update(leaves: list[jax.Array], *batch: PyTree) -> tuple[list[jax.Array], jax.Array]:
        trained, state = jax.tree.unflatten(structure, leaves)
        value, gradients = jax.value_and_grad(loss)(trained, *batch)
        updates, state = optimizer.update(gradients, state, trained)
        return jax.tree.leaves((optax.apply_updates(trained, updates), state)), value

    since_save = Stopwatch()
    with tqdm(
        range(done, steps), "training", total=steps, initial=done, unit="step", disable=not progress
    ) as bar:
        for step in bar:
            leaves, value = update(leaves, *batch_at(step))
            if not np.isfinite(value):
                raise InputError(
                    f"the loss is not finite at step {step + 1}; lower the learning rate, or use float32"
                )
            bar.set_postfix(loss=f"{float(value):.3f}", refresh=False)
            if agreed(step + 1 == steps or since_save.seconds() >= SAVE_EVERY_SECONDS):
                store.save(
                    folder,
                    "training",
                    {index: leaves[int(index)] for index in stored_shapes},
                    {"step": step + 1},
                )
                since_save = Stopwatch()
    return jax.tree.unflatten(structure, leaves)[0]
