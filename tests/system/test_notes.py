import errno
import sys
import types

from mcsd_jax.system.notes import say


def test_a_note_that_cannot_be_written_ends_no_work(monkeypatch):
    attempts = []

    def write(text):
        attempts.append(text)
        raise OSError(errno.EPIPE, "Broken pipe")

    monkeypatch.setattr(sys, "stderr", types.SimpleNamespace(write=write))
    say("compiling")
    assert attempts == ["mcsd: compiling"]
