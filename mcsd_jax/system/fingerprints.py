"""Hashes of static values, such as a `jit`'s static arguments, that are the same in every process."""

import dataclasses
import enum
import hashlib
import types
from collections.abc import Callable, Mapping

import jax
import numpy as np

# We can identify code from these packages by a version number, or by our own source's digest. A user's code cannot be
# identified, since it may change while keeping its name.
_KNOWN_PACKAGES = (
    "mcsd_jax",
    "jax",
    "jaxlib",
    "flax",
    "numpy",
    "builtins",
    "collections",
    "copyreg",
    "functools",
)
_PLAIN = type(None), bool, int, float, str, bytes, enum.Enum, np.dtype, np.generic


class UnknownValueError(Exception):
    """A value holds a user's code, or something else that only this process can identify."""


def fingerprint(value: object) -> str:
    """Returns a hash of `value`. Two values that `jit` would trace differently never have the same hash.

    Raises `UnknownValueError` if the value holds a user's own code.
    """
    # We keep a reference to each value, so that Python cannot free it and give its id to another.
    seen: dict[int, tuple[object, str]] = {}

    def name(value: object) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, type | types.BuiltinFunctionType):
            return _known(value)
        if id(value) not in seen:
            parts = part_names(value)
            description = repr([_known(type(value)), *parts])
            seen[id(value)] = value, hashlib.sha256(description.encode()).hexdigest()
        return seen[id(value)][1]

    def part_names(value: object) -> list[str]:
        if isinstance(value, set | frozenset):  # A set's order differs from process to process.
            return sorted(map(name, value))
        return list(map(name, _parts(value)))

    try:
        return name(value)
    except (TypeError, RecursionError) as error:
        raise UnknownValueError from error


def holds_own_code(value: object) -> bool:
    """Returns whether a static value holds a user's class or function, which may change under the same name."""
    # We keep a reference to each value, so that Python cannot free it and give its id to another.
    seen: dict[int, object] = {}
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, _PLAIN) or id(value) in seen:
            continue
        seen[id(value)] = value
        try:
            if isinstance(value, type | types.BuiltinFunctionType):
                _known(value)
            else:
                pending += [type(value), *_parts(value)]
        except UnknownValueError:
            return True
        # A TypeError comes from a library's object that cannot be pickled, such as a device. That is not a user's code.
        except TypeError:
            continue
    return False


def _parts(value: object) -> list[object]:
    if isinstance(value, jax.tree_util.PyTreeDef):
        return [value.num_leaves, value.node_data(), *value.children()]
    if isinstance(value, types.FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return [
            _known(value),
            value.__code__.co_firstlineno,
            value.__defaults__,
            value.__kwdefaults__,
            *captured,
        ]
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    # We skip fields with `compare=False`, since `jit` ignores those too.
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]
    _known(type(value))
    return list(value.__reduce_ex__(2))


def _known(code: type | Callable[..., object]) -> str:
    if str(code.__module__).partition(".")[0] not in _KNOWN_PACKAGES:
        raise UnknownValueError(code)
    return f"{code.__module__}.{code.__qualname__}"
