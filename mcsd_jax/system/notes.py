"""Status messages on stderr, which tell the user what a slow step is doing."""

import contextlib
import sys

import jax
from tqdm.auto import tqdm


def say(text: str) -> None:
    """Prints one line on stderr, from one host, and above any progress bar."""
    if jax.process_index() == 0:
        # A message is not worth failing the run for, so we ignore a closed pipe or a full disk.
        with contextlib.suppress(OSError):
            tqdm.write(f"mcsd: {text}", file=sys.stderr)
