"""Telling the user why they wait."""

import sys

import jax
from tqdm.auto import tqdm


def say(text: str) -> None:
    """Prints one line on stderr, from one host, and above any progress bar."""
    if jax.process_index() == 0:
        tqdm.write(f"mcsd: {text}", file=sys.stderr)
