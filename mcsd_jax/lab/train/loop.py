"""A training loop that can be killed at any point, and goes on from its last save."""

import functools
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
    """Returns which `size` of `count` items a step takes. Each epoch takes them all, in an order of its own."""
    steps_per_epoch = -(-count // size)
    epoch, number = divmod(step, steps_per_epoch)
    return np.resize(
        np.random.default_rng([seed, epoch]).permutation(count), (steps_per_epoch, size)
    )[number]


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
    """Minimises `loss(trained, *batch_at(step))`. A batch depends only on the step, so resuming changes nothing."""
    # A step donates its inputs, which may be the caller's arrays.
    initial = jax.tree.map(jnp.copy, initial)
    leaves, structure = jax.tree.flatten((initial, optimizer.init(initial)))
    # Orbax cannot store an empty array. An uncommitted array is restored uncommitted, so that it can join a mesh.
    like = {
        str(index): jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=leaf.sharding if leaf.committed else None
        )
        for index, leaf in enumerate(leaves)
        if leaf.size
    }
    done = 0
    if store.holds_save(folder):
        saved = store.open_save(folder, "training")
        restored = saved.restore(like)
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
                    {index: leaves[int(index)] for index in like},
                    {"step": step + 1},
                )
                since_save = Stopwatch()
    return jax.tree.unflatten(structure, leaves)[0]
