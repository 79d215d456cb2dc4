"""Hashes of a user's Python functions, by which a resumed run notices that one has changed.

These are host callbacks, whose code does not show in the lowered program that is hashed beside them.
"""

import contextlib
import functools
import hashlib
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping

import jax
import numpy as np

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def code_digest(function: object) -> str:
    """Returns a digest of a function's code, the values that it reads, and the user's own helpers that it calls.

    An installed library's functions, classes and objects count only by their names.
    """
    digest = hashlib.sha256()
    # We keep a reference to each value, so that Python cannot free it and give its id to another.
    seen: dict[int, object] = {}
    pending = [function]
    while pending:
        value = pending.pop()
        if isinstance(value, str | bytes | int | float | None):
            digest.update(repr(value).encode())
        elif id(value) not in seen:
            seen[id(value)] = value
            parts = list(_parts(value))
            digest.update(f"{type(value).__qualname__}({len(parts)})".encode())
            pending += parts
    return digest.hexdigest()


def _parts(value: object) -> Iterator[object]:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        yield from (str(value.dtype), str(value.shape), np.asarray(value).tobytes())
    elif isinstance(value, tuple | list):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_consts, value.co_names)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, property):
        yield value.fget
    elif _is_installed(value):
        yield from (getattr(value, "__name__", None), getattr(value, "__wrapped__", None))
    elif isinstance(value, types.FunctionType):
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__, *_variables(value))
    elif isinstance(value, type):
        yield from (
            value.__bases__,
            {name: each for name, each in vars(value).items() if name[:2] != "__"},
        )
        yield vars(value).get("__call__")
    elif not isinstance(value, types.ModuleType):
        yield from (type(value), getattr(value, "__dict__", None))


def _variables(function: types.FunctionType) -> Iterator[object]:
    """Yields the outside values that a function reads: its closure, globals, and attributes of the user's modules."""
    names = list(_names(function.__code__))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    yield from values
    for module in values:
        if isinstance(module, types.ModuleType) and not _is_installed(module):
            yield from (vars(module)[name] for name in names if name in vars(module))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_installed(value: object) -> bool:
    """Returns whether a value, or its class, comes from Python itself or an installed library, and not from the
    user.
    """
    is_code = isinstance(value, types.FunctionType | type | types.ModuleType)
    module = inspect.getmodule(value if is_code else type(value))
    if module is None:
        return False
    file = getattr(module, "__file__", None) or ""
    return module.__name__ in sys.builtin_module_names or file.startswith(_LIBRARY_FOLDERS)
