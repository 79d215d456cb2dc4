"""Two ways to steer the logits: a bias for some tokens, and the user's own function of the text so far."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.arrays import AnyArray, as_array, is_concrete, power_of_two
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.system.structures import Structure

PyTree = TypeVar("PyTree")

_STATIC = {"static": True}
_MOST_COPIED = 2**20  # An array with more elements is held once, and not copied into each slot.
_TRIAL_LENGTH = 512
_ALWAYS = np.iinfo(np.int32).max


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


class Bias(NamedTuple):
    """Adds `values` to the logits of `ids` while the answer is shorter than `until`, which is 0 for padding."""

    ids: Int[Array, "batch entries"]
    values: Float[Array, "batch entries"]
    until: Int[Array, "batch entries"]

    @classmethod
    def of(cls, given: Any, batch: int, name: str) -> "Bias":
        """Builds a bias from one mapping of ids to values, or from a mapping for each row."""
        if isinstance(given, Bias):
            return jax.tree.map(
                lambda array: _module(array).broadcast_to(array, (batch, array.shape[1])), given
            )
        rows = [given] if isinstance(given, Mapping) else given
        if not isinstance(rows, list | tuple) or not all(
            isinstance(row, Mapping | None) for row in rows
        ):
            raise InputTypeError(
                f"{name} must map token ids to numbers, like {{13: -5.0}}; got {given!r:.80}"
            )
        if rows is given and len(rows) != batch:
            raise InputError(
                f"{name} must be one mapping or one per row ({batch}), got {len(rows)}"
            )
        entries = [
            [(_token_id(key, name), value, _ALWAYS) for key, value in (row or {}).items()]
            for row in rows
        ]
        width = power_of_two(max(map(len, entries), default=0), 16)
        padded = [row + [(0, 0.0, 0)] * (width - len(row)) for row in entries]
        dtypes: tuple[Any, ...] = np.int32, np.float32, np.int32
        ids, values, until = (
            as_array([[entry[part] for entry in row] for row in padded], name, dtype).reshape(
                len(rows), width
            )
            for part, dtype in enumerate(dtypes)
        )
        if is_concrete(values) and not np.all(np.asarray(values) < np.inf):
            raise InputError(
                f"{name} must hold finite numbers, or -inf to rule a token out; got {given!r:.80}"
            )
        return cls.of(cls(ids, values, until), batch, name)

    @classmethod
    def ruling_out(cls, ids: Int[AnyArray, "entries"], until: Int[AnyArray, "batch"]) -> "Bias":
        numpy = _module(ids, until)
        return cls(*numpy.broadcast_arrays(ids[None], np.float32(-np.inf), until[:, None]))

    @property
    def valid(self) -> Bool[Array, "batch"]:
        """The rows whose values and lengths are all in range."""
        return ((self.values < np.inf) & (self.until >= 0)).all(-1)

    def joined(self, other: "Bias | None") -> "Bias":
        return (
            self
            if other is None
            else jax.tree.map(lambda *two: _module(*two).concatenate(two, 1), self, other)
        )

    def as_dict(self, row: int) -> dict[int, float]:
        """Returns one row's bias as the user gave it."""
        entries = zip(*(np.asarray(array[row]).tolist() for array in self), strict=True)
        return {token: value for token, value, until in entries if until == _ALWAYS}

    def add_to(
        self, logits: Float[Array, "batch nodes vocab"], prefixes: Prefix
    ) -> Float[Array, "batch nodes vocab"]:
        def at_node(logits: Array, answered: Array, bias: Bias) -> Array:
            added = jnp.where(jnp.maximum(answered, 0) < bias.until, bias.values, 0.0)
            return logits.at[bias.ids].add(added, mode="drop")

        return jax.vmap(jax.vmap(at_node, (0, 0, None)))(
            logits, prefixes.length - prefixes.prompt_length, self
        )


class Shared(NamedTuple):
    """Marks an array that all rows share, in a pytree whose other arrays have an entry for each row."""

    array: AnyArray


def map_rows(function: Callable[[AnyArray], Any], tree: PyTree) -> PyTree:
    """Applies `function` to the arrays that have an entry for each row, and leaves the `Shared` ones alone."""
    return jax.tree.map(
        lambda leaf: leaf if _is_shared(leaf) else function(leaf), tree, is_leaf=_is_shared
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Processors:
    """The rows' processors, taken apart so that their arrays are data and all else is static.

    Attributes:
        arrays: for each leaf of the processors' pytree, a `Shared` array, a stack of the rows' own arrays, or None.
        constants: the leaves that are not arrays, such as the function itself, where `arrays` has None.
    """

    arrays: tuple[Any, ...]
    constants: tuple[object, ...] = dataclasses.field(metadata=_STATIC)
    structure: Structure = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, given: Any, name: str = "processor") -> "Processors":
        """Takes apart one processor, or a list with one for each row."""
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
        arrays = []
        constants = []
        for first, *others in zip(*leaves, strict=True):
            is_array = isinstance(first, np.ndarray | np.generic | jax.Array)
            same = all(other is first or (not is_array and other == first) for other in others)
            constants.append(first if same and not is_array else None)
            arrays.append(
                _stacked([first, *others], name)
                if not same
                else Shared(first)
                if is_array
                else None
            )
        return cls(tuple(arrays), tuple(constants), Structure(structures[0]))

    @property
    def is_plain(self) -> bool:
        """Whether it is one function with no arrays."""
        return all(array is None for array in self.arrays)

    @property
    def rows(self) -> int | None:
        """How many rows there are arrays for, if any array differs between them."""
        return next(
            (len(array) for array in self.arrays if array is not None and not _is_shared(array)),
            None,
        )

    @property
    def function(self) -> Processor:
        """The processor put together again. Its arrays must be those of a single row."""
        arrays = [array.array if _is_shared(array) else array for array in self.arrays]
        leaves = [
            constant if array is None else array
            for array, constant in zip(arrays, self.constants, strict=True)
        ]
        return jax.tree.unflatten(self.structure.treedef, leaves)

    def for_slot(self) -> "Processors":
        """Returns one row's processor with its small arrays as the row's own, so that other rows may have others."""

        def own(leaf: Shared | AnyArray) -> Shared | AnyArray:
            is_small = _is_shared(leaf) and np.size(leaf.array) <= _MOST_COPIED
            return leaf.array[None] if is_small else leaf

        return jax.tree.map(own, self, is_leaf=_is_shared)

    def for_any_batch(self) -> "Processors":
        """Returns one row's processor with all of its arrays shared."""
        return map_rows(lambda array: Shared(array[0]), self)

    def key(self) -> Hashable:
        """Returns a value that is equal for two rows' processors if one batch can hold both."""
        leaves, structure = jax.tree.flatten(self, is_leaf=_is_shared)
        return structure, *(
            id(each.array) if _is_shared(each) else (each.shape, each.dtype) for each in leaves
        )

    def check_fits(self, batch: int, vocab_size: int) -> None:
        """Traces the function once, so that an error in it is raised before any decoding."""
        lengths = jax.ShapeDtypeStruct((batch, 1), np.int32)
        prefixes = Prefix(
            jax.ShapeDtypeStruct((batch, 1, _TRIAL_LENGTH), np.int32), lengths, lengths
        )  # type: ignore[arg-type]
        jax.eval_shape(
            Processors.apply,
            self,
            jax.ShapeDtypeStruct((batch, 1, vocab_size), np.float32),
            prefixes,
        )

    def __call__(self, logits: Float[Array, "vocab"], prefix: Prefix) -> Float[Array, "vocab"]:
        return self.function(logits, prefix)

    def apply(
        self, logits: Float[Array, "batch nodes vocab"], prefixes: Prefix
    ) -> Float[Array, "batch nodes vocab"]:
        axes = jax.tree.map(lambda leaf: None if _is_shared(leaf) else 0, self, is_leaf=_is_shared)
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
    return _module(*leaves).stack(leaves)


def _token_id(key: object, name: str) -> int:
    """Accepts an id as text too, since that is how JSON writes a key."""
    if not (text := str(key)).isdecimal():
        raise InputError(f"{name} must have token ids as its keys, got {key!r}")
    return int(text[:18])


def _is_shared(node: object) -> bool:
    return isinstance(node, Shared)


def _module(*arrays: AnyArray) -> ModuleType:
    """Returns NumPy if all the arrays are on the host, so that they stay there, and otherwise `jax.numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np
