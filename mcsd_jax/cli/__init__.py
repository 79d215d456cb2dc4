"""The `mcsd` command. Its modules import JAX only once they run, so that `--help` answers at once."""

import contextlib
import gc
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

from mcsd_jax import __version__
from mcsd_jax.cli import (
    accelerator,
    bench,
    chat,
    convert,
    distill,
    generate,
    score,
    serve,
    train_drafter,
    train_head,
    tune,
)
from mcsd_jax.cli.config import Parser, parse_with_config
from mcsd_jax.system import lazy, pool
from mcsd_jax.system.errors import InputError, InputTypeError, one_line
from mcsd_jax.text.terminal import note

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "score": score,
    "serve": serve,
    "bench": bench,
    "accelerator": accelerator,
    "tune": tune,
    "train-drafter": train_drafter,
    "train-head": train_head,
    "distill": distill,
    "convert": convert,
}
# Imports and tracing make millions of objects that all stay alive. At Python's own threshold, the garbage collector
# spends a tenth of a command's start on walking them.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Bad input gives status 2 and a one-line cause; a fault of ours gives 1 and its traceback."""
    parser = Parser(prog="mcsd", description="Multi-candidate speculative decoding in JAX.")
    parser.add_argument("--version", action="version", version=f"mcsd {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(
            subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        )
    owns_process = argv is None
    argv = list(sys.argv[1:] if argv is None else argv)
    writes_files = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(
                f"mcsd: warning: {' '.join(str(message).split())}"
            )
            name = parser.parse_known_args(argv)[0].command
            arguments = parse_with_config(subparsers.choices[name], argv[argv.index(name) + 1 :])
            writes_files = any(getattr(arguments, each, None) for each in ("out", "plot", "folder"))
            # `bench` is left out, since the engines that it compares with may need PyTorch, and their own GPU memory.
            if owns_process and name != "bench":
                gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
                pool.enlarge()
                lazy.import_transformers_without_torch()
            _COMMANDS[name].run(arguments)
            sys.stdout.flush()
    except KeyboardInterrupt:
        note("\nmcsd: interrupted")
        return 130
    except BrokenPipeError:  # The reader has what it wanted, but a file may not be whole.
        _drop_output()
        with contextlib.suppress(BrokenPipeError):
            if writes_files:
                note("mcsd: stopped, since its output was closed; run it again to finish its files")
        return 141 if writes_files else 0
    except (InputError, InputTypeError, OSError) as error:
        if os.environ.get("MCSD_TRACEBACK"):
            raise
        note(f"mcsd: error: {one_line(error)}")
        return 2
    except Exception:
        note(
            f"{traceback.format_exc()}mcsd: this is a fault in mcsd_jax or a library under it, and not in your input"
        )
        return 1
    return 0


def _drop_output() -> None:
    """Redirects stdout to the null device after a broken pipe, or Python's flush at exit would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
