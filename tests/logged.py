"""Notes the calls which really run: those of a model, and those in the package's Python code."""

import contextlib
import dataclasses
import sys

import jax
import numpy as np

from tests import tiny

_CALLS = []


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Logged(tiny.Bigram):
    name: str = dataclasses.field(default="target", metadata={"static": True})
    context_length = 4096

    def __call__(self, tokens, *rest):
        jax.debug.callback(lambda fed: _CALLS.append((self.name, *fed.shape)), tokens)
        return super().__call__(tokens, *rest)


def counting(size=264, name="target"):
    """It follows each token with the next, so a prompt's last token sets how far away the end token is."""
    return dataclasses.replace(Logged.of(np.roll(np.eye(size), 1, axis=1)), name=name)


@contextlib.contextmanager
def calls():
    """Once the block ends, the list has each call's model name, rows and tokens a row."""
    found = []
    jax.effects_barrier()
    _CALLS.clear()
    yield found
    jax.effects_barrier()
    found += _CALLS


@contextlib.contextmanager
def python_calls():
    """Lists the calls and returns in the package's own code, those of built-in functions included.

    Other code is left out, since it is a matter of chance whether JAX runs a callback on this thread.
    """
    events = []

    def note(frame, event, _):
        if frame.f_globals.get("__name__", "").startswith("mcsd_jax"):
            events.append(event)

    sys.setprofile(note)
    try:
        yield events
    finally:
        sys.setprofile(None)


def tokens_fed(found, name="target"):
    return sum(rows * width for model, rows, width in found if model == name)
