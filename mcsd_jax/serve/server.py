"""Puts the parts together: the engine runs on the caller's thread, and HTTP on a thread beside it."""

import socket
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import uvicorn

from mcsd_jax.engine.engine import Models
from mcsd_jax.serve.app import App
from mcsd_jax.serve.connection import Connection
from mcsd_jax.serve.translator import Translator
from mcsd_jax.serve.worker import Worker
from mcsd_jax.system.errors import InputError

_SWITCH_SECONDS = 0.0003
_USUAL_CONTEXT = 4000  # With a tree's margin, this fits caches of 4,096 positions.


class Server:
    """Serves a pipeline on a socket from `access.bind`, which was given the same `api_key`.

    Args:
        model: the name by which requests ask for it.
        context: the most tokens of a prompt and its answer.
        queue: how many answers may wait while every slot is taken.
        trust_clients: lets every request reuse any part of another's prompt, and draft from its answer.
        chat_template_kwargs: the template's variables, for each chat that does not set them itself.
        slots, settings: as for `Engine`.
    """

    def __init__(
        self,
        pipe: Models,
        listener: socket.socket,
        *,
        model: str,
        api_key: str | None = None,
        context: int | None = None,
        queue: int = 256,
        trust_clients: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        slots: int | None = None,
        **settings: Any,
    ) -> None:
        if jax.process_count() > 1:
            raise InputError("a server runs on one host; start one on each, behind a proxy")
        longest = pipe.planner.target.context_length
        self.context = min(_USUAL_CONTEXT, longest) if context is None else context
        if self.context > longest:
            raise InputError(
                f"--context is {context}, and the model's context holds {longest} tokens"
            )
        self._listener = listener
        translator = Translator(pipe.resolver, self.context, chat_template_kwargs)
        self.worker = Worker(pipe, self.context, slots, settings, trust_clients=trust_clients)
        app = App(self.worker, translator, model=model, queue=queue, api_key=api_key)
        # The access log is off, since it would record paths, in which a client may put anything.
        config = uvicorn.Config(
            app,
            http=Connection,
            loop="asyncio",
            lifespan="off",
            ws="none",
            access_log=False,
            log_level="error",
        )
        self._http = uvicorn.Server(config)

    @property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run(self, when_ready: Callable[[], None]) -> None:
        """Compiles its first programs, while `/health` says 503, and then serves until `stop`."""
        # An engine step releases Python's GIL dozens of times. While the HTTP thread is busy, the step waits this long
        # each time to get it back, and the default of 5 ms would dominate the step.
        sys.setswitchinterval(_SWITCH_SECONDS)
        thread = threading.Thread(
            target=self._http.run, args=([self._listener],), name="http", daemon=True
        )
        thread.start()
        try:
            self.worker.warm_up()
            when_ready()
            self.worker.run(thread.is_alive)
        finally:
            self._http.should_exit = self._http.force_exit = True
            # After an interruption, answers that are under way are not awaited.
            thread.join(timeout=1)
            self.worker.compiler.stop()

    def stop(self) -> None:
        """Takes no more requests. `run` returns once those that were taken have been answered."""
        self._http.should_exit = True
