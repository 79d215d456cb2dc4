"""Compiles a server's programs: the first before it answers, and the rest on a thread beside the answers."""

import threading
from collections.abc import Sequence

from mcsd_jax.engine.precompile import Stage
from mcsd_jax.kernels.compile_progress import with_progress
from mcsd_jax.serve.errors import log_fault
from mcsd_jax.system.notes import say


class Compiler:
    """Compiles a server's programs in stages: the first on the caller's thread, and the rest in the background.

    Attributes:
        done: how many of them are finished.
        has_failed: whether one has raised an error. The later ones build on it, so they are left out.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.done = 0
        self.has_failed = False
        self._stages = stages
        self._unstarted = threading.Lock()  # Whichever thread takes this starts the work.
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._compile_rest, name="compiler", daemon=True)

    @property
    def progress(self) -> str | None:
        """A description of the compilation stage that is running or next, or None if all are done or one has failed."""
        done = self.done
        if self.has_failed or done == len(self._stages):
            return None
        return f"step {done + 1} of {len(self._stages)}, for {self._stages[done].purpose}"

    def compile_next(self) -> None:
        with with_progress(self.progress or ""):
            self._stages[self.done].compile()
        self.done += 1

    def start(self) -> None:
        """Begins to compile the remaining stages in the background, unless that has begun."""
        if self._unstarted.acquire(blocking=False):
            self._thread.start()

    def stop(self) -> None:
        """Stops compiling, and waits for the current stage, since a process that exits while XLA compiles may crash."""
        self._stopping.set()
        if self._thread.is_alive():
            if progress := self.progress:
                say(f"stopping after {progress}")
            self._thread.join()

    def _compile_rest(self) -> None:
        try:
            while self.progress and not self._stopping.is_set():
                self.compile_next()
        except Exception as error:  # The server goes on with the programs that it has.
            say(f"could not compile {self.progress}")
            self.has_failed = True
            log_fault(error)
        if self.done == len(self._stages):
            say("every program is ready")
