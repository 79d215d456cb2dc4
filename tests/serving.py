"""A server on loopback, on a thread of the test's own process."""

import contextlib
import threading
import time

from mcsd_jax.serve.access import bind
from mcsd_jax.serve.server import Server

PATIENCE = 300  # Only a test that has hung waits this long.


@contextlib.contextmanager
def running(pipe, *, api_key=None, compiled=True, **settings):
    """Gives the server once it has `compiled` everything, or else as soon as it is healthy."""
    with bind("127.0.0.1", 0, api_key) as listener:
        server = Server(pipe, listener, model="tiny", api_key=api_key, **settings)
        thread = threading.Thread(target=server.run, args=(lambda: None,), daemon=True)
        thread.start()
        while not server.worker.ready.wait(0.05):
            assert thread.is_alive()
        try:
            if compiled:
                compile_all(server)
            yield server
        finally:
            server.stop()
            thread.join(PATIENCE)
        assert not thread.is_alive()


def compile_all(server):
    compiler = server.worker.compiler
    compiler.start()
    while compiler.progress:
        time.sleep(0.05)
    assert not compiler.has_failed
