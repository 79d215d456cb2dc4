"""A server on loopback, on a thread of the test's own process."""

import contextlib
import threading

from mcsd_jax.serve.access import bind
from mcsd_jax.serve.server import Server

PATIENCE = 300  # Only a test that has hung waits this long.


@contextlib.contextmanager
def running(pipe, *, api_key=None, **settings):
    with bind("127.0.0.1", 0, api_key) as listener:
        server = Server(pipe, listener, model="tiny", api_key=api_key, **settings)
        thread = threading.Thread(target=server.run, args=(lambda: None,), daemon=True)
        thread.start()
        while not server.worker.ready.wait(0.05):
            assert thread.is_alive()
        try:
            yield server
        finally:
            server.stop()
            thread.join(PATIENCE)
        assert not thread.is_alive()
