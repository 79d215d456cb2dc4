"""Naming, writing and reading the files in which `CachedJit` stores compiled programs."""

import contextlib
import functools
import os
import pickle
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import flax
import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable

from mcsd_jax.kernels import hardware, trials
from mcsd_jax.kernels.signatures import Signature
from mcsd_jax.system import source
from mcsd_jax.system.fingerprints import UnknownValueError, fingerprint
from mcsd_jax.system.folders import cache_folder, read_cached, write_cached


def program_path(
    function_name: str,
    signatures: Sequence[Signature],
    static: Mapping[str, object],
    settings: str,
    device: hardware.Device,
) -> Path | None:
    """Returns the file for a program, whose name is a hash of everything that the program's trace depends on.

    Returns None if the program cannot be stored safely, as when an argument holds a user's own code.
    """
    try:
        described = [
            (each.structure, repr(each.types), bool(each.devices), each.compiler_options)
            for each in signatures
        ]
        name = fingerprint([function_name, _environment(device), described, static, settings])
    # An OSError means that the package's source files, which we hash, are being replaced, as by an upgrade.
    except (UnknownValueError, OSError):
        return None
    folder = cache_folder("programs")
    if folder is None or not source.is_unchanged():
        return None
    return folder / name


def load_program(
    path: Path, inputs: jax.tree_util.PyTreeDef, device: hardware.Device
) -> jax.stages.Compiled | None:
    """Returns the program that is stored at `path`, or None if the file is missing or damaged."""
    try:
        code, outputs = pickle.loads(zlib.decompress(read_cached(path)))
        return serialize_executable.deserialize_and_load(
            code, inputs, outputs, device.client, [device]
        )
    except Exception:  # A damaged file can raise almost any kind of error.
        return None


def save_program(path: Path, program: jax.stages.Compiled) -> None:
    """Writes a program to `path` if that is possible. A failure only means that the next run compiles again."""
    # `path` holds a hash of our source. If a file has been edited since, tracing may have imported the new version, and
    # the program would be stored under the wrong hash.
    if not source.is_unchanged():
        return
    with contextlib.suppress(Exception):  # Some devices cannot serialise their programs.
        code, _, outputs = serialize_executable.serialize(program)
        write_cached(path, zlib.compress(pickle.dumps((code, outputs)), 1))


@functools.cache
def _environment(device: hardware.Device) -> list[object]:
    """Returns all that a program depends on besides its arguments and JAX's settings."""
    # We ask the imported modules for their versions, since a notebook may have installed newer ones after the import.
    versions = [library.__version__ for library in (jax, jaxlib, flax, np)]
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    processor = (
        hardware.description([device]),
        hardware.cpu_info().get("flags"),
        hardware.cpu_info().get("Features"),
    )
    runtime = (
        sys.version,
        device.id,
        device.client.platform_version,
        hardware.native_build([device]),
    )
    return [source.digest(), versions, flags, processor, runtime, trials.conditions(device)]
