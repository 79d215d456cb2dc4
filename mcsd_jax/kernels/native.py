"""Building and loading the CPU kernels in `cpp/`.

They are compiled on first use, for this processor and this `jaxlib`, which keeps the wheel pure.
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
# The kernels spell out their vectors and unrolling, so -O3 would only make the first run wait longer.
FLAGS = (
    *("-std=c++17", "-O2", "-ftree-vectorize", "-fvisibility-inlines-hidden", "-pthread"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"),
)
_TARGETS = (
    "mcsd_linear",
    "mcsd_quantized_linear",
    "mcsd_norm",
    "mcsd_attention",
    "mcsd_write",
    "mcsd_write_around",
)
_LOADING = threading.Lock()


def load() -> str | None:
    """Registers the kernels with XLA, and returns this build's name. If it cannot, it says so and returns None."""
    with _LOADING:
        return _loaded()


def begin() -> bool:
    """Starts `load` in the background, and returns whether there is a compiler for it."""
    if os.environ.get("MCSD_NATIVE") == "0" or not shutil.which(_compiler()[0]):
        return load() is not None
    threading.Thread(target=load).start()
    return True


def _compiler() -> list[str]:
    # On Windows a backslash separates folders, and escapes nothing.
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
            cause = f"{error.cmd[0]} failed: {next((line for line in lines if 'error' in line), lines[0])}"
        except (OSError, ValueError, RuntimeError) as error:
            cause = one_line(error)
    say(f"using XLA's slower CPU kernels in place of the native ones ({cause})")
    return None


def _load() -> str:
    this_processor = (
        "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    )
    compiler = [*_compiler(), *FLAGS, this_processor]
    # The compiler's macros name its version and the processor's features: machines may share a home folder.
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
    """Opens a library after checking the hash at its end. A truncated one would load, and then kill the process."""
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
            # Either folder may be on a disk that forbids running code.
            with contextlib.suppress(OSError):
                return ctypes.CDLL(str(keep))
        return ctypes.CDLL(str(built))


def _run(*command: str | Path) -> str:
    return subprocess.run(
        command, check=True, capture_output=True, text=True, errors="replace"
    ).stdout
