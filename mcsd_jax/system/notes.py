"""Telling the user why they wait."""

import contextlib
import sys

import jax
from tqdm.auto import tqdm


def say(text: str) -> None:
    """Prints one line on stderr, from one host, and above any progress bar."""
    if jax.process_index() == 0:
        # A closed pipe or a full disk must not end the work that this describes.
        with contextlib.suppress(OSError):
            tqdm.write(f"mcsd: {text}", file=sys.stderr)
