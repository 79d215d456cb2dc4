"""The `mcsd` command. Its modules import JAX only once they run, so that `--help` answers at once."""

import os
import sys
from collections.abc import Sequence

from mcsd_jax import __version__
from mcsd_jax.cli import bench, convert, distill, generate, train_head, tune
from mcsd_jax.cli.config import Parser, parse_with_config
from mcsd_jax.terminal import printable

_COMMANDS = {
    "generate": generate,
    "bench": bench,
    "tune": tune,
    "train-head": train_head,
    "distill": distill,
    "convert": convert,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Bad input gives status 2 and a one-line cause."""
    parser = Parser(prog="mcsd", description="Multi-candidate speculative decoding in JAX.")
    parser.add_argument("--version", action="version", version=f"mcsd {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    argv = list(sys.argv[1:] if argv is None else argv)
    try:
        name = parser.parse_known_args(argv)[0].command
        _COMMANDS[name].run(parse_with_config(subparsers.choices[name], argv[argv.index(name) + 1 :]))
    except KeyboardInterrupt:
        print("\nmcsd: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, TypeError, OSError) as error:
        if os.environ.get("MCSD_TRACEBACK"):
            raise
        print(f"mcsd: error: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        return 2
    return 0
