"""Saving and loading acceptance heads with Orbax."""

import dataclasses
import os

import jax
import jax.numpy as jnp

from mcsd_jax.draft.head import Head, HeadRecord
from mcsd_jax.loading import store
from mcsd_jax.loading.files import CheckpointError

_ARRAYS = [field.name for field in dataclasses.fields(Head) if field.name != "record"]
# Only an acceptance head that was trained with `judges="drawn"` has these arrays, which read a drafted token's
# embedding. No save of format version 1 has them.
_JOINT = ("joint", "joint_readout")


def save_head(head: Head, folder: str | os.PathLike[str]) -> None:
    """Saves an acceptance head for `load_head` to read. An interrupted save leaves the previous head whole."""
    arrays = {name: getattr(head, name) for name in _ARRAYS if getattr(head, name) is not None}
    metadata = {
        "record": dataclasses.asdict(head.record),
        "shapes": {name: a.shape for name, a in arrays.items()},
    }
    store.save(
        folder, "head", {name: array for name, array in arrays.items() if array.size}, metadata
    )


def load_head(folder: str | os.PathLike[str]) -> Head:
    """Loads the acceptance head that `mcsd train-head` or `save_head` wrote."""
    saved = store.open_save(folder, "head")
    try:
        record = HeadRecord(**saved.metadata["record"])
        shapes = saved.metadata["shapes"]
        names = [name for name in _ARRAYS if name not in _JOINT or "joint" in shapes]
        like = {name: jax.ShapeDtypeStruct(tuple(shapes[name]), jnp.float32) for name in names}
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{folder}/{store.MANIFEST} is damaged ({error}); copy or train the head again"
        ) from None
    # Orbax cannot store an empty array, which a head with no residual blocks has, so we recreate those from their
    # shapes.
    empty = {name: jnp.zeros(spec.shape) for name, spec in like.items() if not spec.size}
    return Head(
        **empty,
        **saved.restore({name: spec for name, spec in like.items() if spec.size}),
        record=record,
    )
