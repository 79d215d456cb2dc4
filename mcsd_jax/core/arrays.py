"""Checks and shapes of arrays. Concrete values stay on the host, so that checking them compiles nothing."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from mcsd_jax.system.errors import InputError, InputTypeError

Arrays = TypeVar("Arrays")
# A NumPy array, a JAX array or a tracer. It is `Any` because their type stubs differ too much for a union to
# type-check.
AnyArray = Any
# What a user may pass: an array, a number, or nested lists of them.
ArrayInput = ArrayLike | Sequence["ArrayInput"]


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Restores JAX's usual rules for ranks and dtypes, which our code assumes, if the caller has set stricter ones."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def is_concrete(value: AnyArray) -> bool:
    """Returns whether this process can read every element now. It cannot in a trace, or if other hosts hold some."""
    if isinstance(value, jax.core.Tracer):
        return False
    return not isinstance(value, jax.Array) or value.is_fully_addressable


def as_array(value: Any, name: str, dtype: type[np.int32] | type[np.float32]) -> AnyArray:
    """Returns `value` as an array of `dtype`. Raises for the wrong kind of value, such as a float for an int."""
    if not isinstance(value, jax.Array):
        on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        try:
            value = jnp.asarray(value) if on_device else np.asarray(value)
        except (TypeError, ValueError):
            raise InputError(
                f"{name} must be a rectangular array of numbers; pad its rows to one width"
            ) from None
    whole = dtype is np.int32
    if value.size and not jnp.issubdtype(value.dtype, jnp.integer if whole else jnp.number):
        raise InputTypeError(
            f"{name} must hold {'whole numbers' if whole else 'numbers'}, got {value.dtype}"
        )
    if whole and isinstance(value, np.ndarray):
        limits = np.iinfo(np.int32)
        # Clipping stops a huge id from wrapping around in int32, where it could pass for a valid one.
        value = value.astype(np.float64).clip(limits.min, limits.max)
    return value.astype(dtype)


def per_row(value: AnyArray, batch: int, name: str) -> AnyArray:
    """Returns one value per row, from one value or from `batch` of them."""
    if value.shape == (batch,):
        return value
    if value.shape != ():
        raise InputError(
            f"{name} must be one value or one per row ({batch}), got shape {value.shape}"
        )
    return (jnp if isinstance(value, jax.Array) else np).broadcast_to(value, (batch,))


def take_by_row(arrays: Arrays, indices: Int[Array, "batch taken"]) -> Arrays:
    """Returns `array[row, indices[row]]` for each row, of every array in a pytree. Indices are clipped to the range."""
    take = jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))
    return jax.tree.map(lambda array: take(array, indices), arrays)


def whole_number(value: SupportsIndex, name: str, *, least: int, most: int | None = None) -> int:
    """Returns `value` as a Python integer, and raises unless it lies between `least` and `most`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise InputTypeError(
            f"{name} must be a Python integer, known when the call is traced; got {value!r}"
        ) from None
    if number < least:
        raise InputError(f"{name} must be at least {least}, got {number}")
    if most is not None and number > most:
        raise InputError(f"{name} must be at most {most:,}, which is the limit; got {number}")
    return number


def power_of_two(size: int, least: int = 1) -> int:
    """Rounds a size up to a power of two, or to `least` if that is more, so that few shapes are compiled."""
    return least if size <= least else 1 << (int(size) - 1).bit_length()


def padded_size(size: int, least: int, halves_from: int = 256) -> int:
    """Rounds a size up so that few shapes are compiled: to a power of two, and at least to `least`.

    Above `halves_from`, the sizes halfway between two powers are used too, so 300 becomes 384 and not 512.
    """
    power = power_of_two(size, least)
    return 3 * power // 4 if halves_from < size <= 3 * power // 4 else power


def require_positive(value: float, name: str) -> None:
    if not 0 < value < np.inf:
        raise InputError(f"{name} must be a finite number over 0, got {value}")


def in_vocabulary(ids: Int[AnyArray, "*shape"], vocab_size: int) -> Bool[AnyArray, "*shape"]:
    return (ids >= 0) & (ids < vocab_size)


def checked_tokens(
    tokens: ArrayInput, lengths: ArrayInput | None, vocab_size: int, context_length: int
) -> tuple[AnyArray, AnyArray]:
    """Checks rows of token ids and their lengths, and returns both as int32. Padding may hold anything."""
    tokens = as_array(tokens, "tokens", np.int32)
    if tokens.ndim != 2 or 0 in tokens.shape:
        raise InputError(
            f"tokens must have shape [batch, width], neither of them 0; got {tokens.shape}"
        )
    batch, width = tokens.shape
    lengths = per_row(
        as_array(width if lengths is None else lengths, "lengths", np.int32), batch, "lengths"
    )
    if not is_concrete(lengths):
        return tokens, lengths
    known = np.asarray(lengths)
    if known.min() < 1 or known.max() > width:
        raise InputError(
            f"lengths must be between 1 and the width of tokens ({width}), got {known.tolist()}"
        )
    if known.max() > context_length:
        raise InputError(
            f"tokens: row {known.argmax()} has {known.max()} tokens, but the model's context holds "
            f"{context_length}; shorten it"
        )
    if is_concrete(tokens):
        ids = np.where(np.arange(width) < known[:, None], np.asarray(tokens), 0)
        for row, column in np.argwhere(~in_vocabulary(ids, vocab_size))[:1]:
            raise InputError(
                f"tokens[{row}, {column}] is {ids[row, column]}, outside the vocabulary (0 to {vocab_size - 1}); "
                "check the tokenizer, and pass lengths if this is padding"
            )
    return tokens, lengths
