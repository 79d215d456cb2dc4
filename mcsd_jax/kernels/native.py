"""Building and loading the CPU kernels in `cpp/`.

They are compiled on first use, for this processor and this `jaxlib`, so that the wheel holds no binaries.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import jax
import jaxlib

from mcsd_jax.system import source
from mcsd_jax.system.errors import one_line
from mcsd_jax.system.folders import cache_folder, read_cached, write_cached
from mcsd_jax.system.notes import say

SOURCES = Path(__file__).with_name("cpp")
# The kernels are vectorised and unrolled by hand, so -O3 would only make the first run wait longer for the compiler.
FLAGS = (
    *("-std=c++17", "-O2", "-ftree-vectorize", "-fvisibility-inlines-hidden", "-pthread"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"),
)
_TARGETS = (
    "mcsd_linear",
    "mcsd_quantized_linear",
    "mcsd_norm",
    "mcsd_swiglu",
    "mcsd_attention",
    "mcsd_write",
    "mcsd_write_around",
)
_LOADING = threading.Lock()


def load() -> str | None:
    """Builds the kernels if need be, registers them with XLA, and returns the build's name.

    On any failure this tells the user once, and returns None. XLA's own kernels are then used.
    """
    with _LOADING:
        return _loaded()


def begin() -> bool:
    """Starts building the C++ CPU kernels on a background thread, and returns whether there is a compiler for them."""
    if os.environ.get("MCSD_NATIVE") == "0" or not shutil.which(_compiler()[0]):
        return load() is not None
    threading.Thread(target=load).start()
    return True


def _compiler() -> list[str]:
    # On Windows a backslash separates folders, so we must not read it as an escape character.
    words = shlex.split(os.environ.get("CXX") or "", posix=sys.platform != "win32")
    return [word.strip('"') for word in words] or ["c++"]


@functools.cache
def _loaded() -> str | None:
    if os.environ.get("MCSD_NATIVE") == "0":
        cause = "MCSD_NATIVE=0"
    else:
        try:
            return _load()
        except FileNotFoundError as error:
            cause = f"there is no {error.filename}; install a C++ compiler, or name one in CXX"
        except subprocess.CalledProcessError as error:
            lines = error.stderr.splitlines() or [f"status {error.returncode}"]
            first_error = next((line for line in lines if "error" in line), lines[0])
            cause = f"{error.cmd[0]} failed: {first_error}"
        except (OSError, ValueError, RuntimeError) as error:
            cause = one_line(error)
    say(f"using XLA's slower CPU kernels in place of the native ones ({cause})")
    return None


def _load() -> str:
    this_processor = (
        "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    )
    compiler = [*_compiler(), *FLAGS, this_processor]
    # Different machines may share one cache folder. So the build's name includes the compiler's predefined macros,
    # which give its version and this processor's features.
    parts = [
        jaxlib.__version__,
        *compiler,
        *sorted(_run(*compiler, "-dM", "-E", "-x", "c++", os.devnull).splitlines()),
    ]
    parts += [path.read_text() for path in sorted(SOURCES.iterdir())]
    name = hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]
    folder = cache_folder("kernels")
    kept = folder / f"{name}.so" if folder else None
    try:
        library = _opened(kept) if kept else _build(compiler, None)
    except OSError:  # The library is not built yet, or is damaged.
        library = _build(compiler, kept)
    for target in _TARGETS:
        jax.ffi.register_ffi_target(
            target, jax.ffi.pycapsule(getattr(library, target)), platform="cpu"
        )
    return name


def _opened(path: Path) -> ctypes.CDLL:
    """Loads a shared library after checking the SHA-256 that we appended to it. A truncated one would crash the
    process.
    """
    contents = read_cached(path)
    if hashlib.sha256(contents[:-32]).digest() != contents[-32:]:
        raise OSError(f"{path} is damaged")
    return ctypes.CDLL(str(path))


def _build(compiler: list[str], keep: Path | None) -> ctypes.CDLL:
    say("compiling the kernels for this processor")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        built = Path(scratch, "kernels.so")
        _run(
            *compiler,
            "-shared",
            "-fPIC",
            "-isystem",
            jax.ffi.include_dir(),
            SOURCES / "handlers.cc",
            "-o",
            built,
        )
        code = built.read_bytes()
        if (
            keep
            and source.is_unchanged()
            and write_cached(keep, code + hashlib.sha256(code).digest())
        ):
            # Either the cache folder or the temporary one may be mounted `noexec`, so we try to load the library from
            # each in turn.
            with contextlib.suppress(OSError):
                return ctypes.CDLL(str(keep))
        return ctypes.CDLL(str(built))


def _run(*command: str | Path) -> str:
    return subprocess.run(
        command, check=True, capture_output=True, text=True, errors="replace"
    ).stdout
