"""Logits processors: a user's own function of the logits and the text so far."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mcsd_jax.core.arrays import AnyArray
from mcsd_jax.core.shared_arrays import Shared, is_shared, map_rows
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.system.structures import Structure

_STATIC = {"static": True}
_MAX_COPIED_SIZE = 2**20  # An array with more elements is held once, and not copied into each slot.
_TRIAL_LENGTH = 512


class Prefix(NamedTuple):
    """The text whose next token is being chosen. At a node of a tree, the text ends with that node's own path.

    Attributes:
        tokens: the prompt and the answer so far, then -1.
        length: how many tokens that is.
        prompt_length: how many of them are the prompt.
    """

    tokens: Int[Array, "*nodes capacity"]
    length: Int[Array, "*nodes"]
    prompt_length: Int[Array, "*nodes"]


Processor = Callable[[Float[Array, "vocab"], Prefix], Float[Array, "vocab"]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Processors:
    """Each row's logits processor, split so that `jit` traces its arrays and treats everything else as static.

    Attributes:
        arrays: for each leaf of the processors' pytree, a `Shared` array, a stack of the rows' own arrays, or None.
        constants: the leaves that are not arrays, such as the function itself, where `arrays` has None.
    """

    arrays: tuple[Any, ...]
    constants: tuple[object, ...] = dataclasses.field(metadata=_STATIC)
    structure: Structure = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, given: Any, name: str = "processor") -> "Processors":
        """Splits a logits processor, or a list with one for each row, into its arrays and its static parts."""
        if isinstance(given, Processors):
            return given
        rows = given if isinstance(given, list | tuple) and not callable(given) else [given]
        if not rows or not all(map(callable, rows)):
            raise InputTypeError(
                f"{name} must be a function of logits and a Prefix, or one per row; got {given!r:.80}"
            )
        leaves, structures = zip(*map(jax.tree.flatten, rows), strict=True)
        if len(set(map(Structure, structures))) > 1:
            raise InputError(
                f"{name}: rows may differ only in their arrays; give each a Partial of one function"
            )
        arrays: list[Shared | AnyArray | None] = []
        constants = []
        for first, *others in zip(*leaves, strict=True):
            is_array = isinstance(first, np.ndarray | np.generic | jax.Array)
            same = all(other is first or (not is_array and other == first) for other in others)
            constants.append(first if same and not is_array else None)
            if not same:
                arrays.append(_stacked([first, *others], name))
            elif is_array:
                arrays.append(Shared(first))
            else:
                arrays.append(None)
        return cls(tuple(arrays), tuple(constants), Structure(structures[0]))

    @property
    def is_plain(self) -> bool:
        """Whether every row uses the same processor, and that processor holds no arrays."""
        return all(array is None for array in self.arrays)

    @property
    def rows(self) -> int | None:
        """The batch size that the processors were given for, or None if all rows share every array."""
        return next(
            (len(array) for array in self.arrays if array is not None and not is_shared(array)),
            None,
        )

    @property
    def function(self) -> Processor:
        """The user's processor, rebuilt from its arrays and constants. The arrays must be those of a single row."""
        arrays = [array.array if is_shared(array) else array for array in self.arrays]
        leaves = [
            constant if array is None else array
            for array, constant in zip(arrays, self.constants, strict=True)
        ]
        return jax.tree.unflatten(self.structure.treedef, leaves)

    def for_slot(self) -> "Processors":
        """Prepares one request's logits processor to be written into a row (a slot) of the engine's running batch.

        Each small array gets a batch axis, so that requests whose processors differ only in such arrays run together.
        """

        def own(leaf: Shared | AnyArray) -> Shared | AnyArray:
            is_small = is_shared(leaf) and np.size(leaf.array) <= _MAX_COPIED_SIZE
            return leaf.array[None] if is_small else leaf

        return jax.tree.map(own, self, is_leaf=is_shared)

    def for_any_batch(self) -> "Processors":
        """Returns a one-row processor with every array marked as `Shared`, so that it suits a batch of any size."""
        return map_rows(lambda array: Shared(array[0]), self)

    def key(self) -> Hashable:
        """Returns a value that is equal for two requests' logits processors if the engine can run both in one batch."""
        leaves, structure = jax.tree.flatten(self, is_leaf=is_shared)
        return structure, *(
            id(each.array) if is_shared(each) else (each.shape, each.dtype) for each in leaves
        )

    def check_fits(self, batch: int, vocab_size: int) -> None:
        """Traces the function once, so that an error in it is raised before any decoding."""
        lengths: Any = jax.ShapeDtypeStruct((batch, 1), np.int32)
        tokens: Any = jax.ShapeDtypeStruct((batch, 1, _TRIAL_LENGTH), np.int32)
        logits = jax.ShapeDtypeStruct((batch, 1, vocab_size), np.float32)
        jax.eval_shape(Processors.apply, self, logits, Prefix(tokens, lengths, lengths))

    def __call__(self, logits: Float[Array, "vocab"], prefix: Prefix) -> Float[Array, "vocab"]:
        return self.function(logits, prefix)

    def apply(
        self, logits: Float[Array, "batch nodes vocab"], prefixes: Prefix
    ) -> Float[Array, "batch nodes vocab"]:
        axes = jax.tree.map(lambda leaf: None if is_shared(leaf) else 0, self, is_leaf=is_shared)
        processed = jax.vmap(jax.vmap(operator.call, (None, 0, 0)), (axes, 0, 0))(
            self, logits, prefixes
        )
        if jnp.shape(processed) != logits.shape:
            raise InputError(
                f"processor must return logits of the shape that it is given, {logits.shape[2:]}"
            )
        return processed.astype(jnp.float32)


def _stacked(leaves: Sequence[Any], name: str) -> AnyArray:
    numeric = all(
        isinstance(leaf, np.ndarray | np.generic | jax.Array | int | float) for leaf in leaves
    )
    if not numeric or len({np.shape(leaf) for leaf in leaves}) > 1:
        raise InputError(
            f"{name}: rows may differ only in their arrays, which must have one shape; pad the shorter"
        )
    return numpy_for(*leaves).stack(leaves)


def numpy_for(*arrays: AnyArray) -> ModuleType:
    """Returns NumPy if all the arrays are on the host, so that they stay there, and otherwise `jax.numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np
