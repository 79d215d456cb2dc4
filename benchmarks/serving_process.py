"""Starts `mcsd serve` on loopback for a benchmark, and sends it requests."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

Json = dict[str, Any]


@contextlib.contextmanager
def started(
    flags: Sequence[str], *, compiled: bool = True
) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """Starts `mcsd serve` with these flags, and yields its process and address.

    With `compiled`, it first waits until the server has compiled all of its programs.

    At the end of the block the server gets SIGTERM, and is awaited.
    """
    command = [
        sys.executable,
        "-m",
        "mcsd_jax",
        "serve",
        *flags,
        "--host",
        "127.0.0.1",
        "--port",
        "0",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if address := re.search(r"^mcsd: serving .* at http://(\S+)/v1", line):
                    break
            else:
                sys.exit(2)
            threading.Thread(
                target=sys.stderr.writelines, args=(process.stderr,), daemon=True
            ).start()
            while compiled and _is_compiling(address[1]):
                time.sleep(0.5)
            yield process, address[1]
        finally:
            process.terminate()
            process.wait()


def sent(
    address: str, path: str, body: Json | None = None
) -> contextlib.closing[http.client.HTTPConnection]:
    """Posts a body, or with none gets the path, and returns the connection before any reply is read."""
    connection = http.client.HTTPConnection(address, timeout=600)
    if body is None:
        connection.request("GET", path)
    else:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    return contextlib.closing(connection)


def _is_compiling(address: str) -> bool:
    with sent(address, "/health") as connection:
        return "compiling" in json.load(connection.getresponse())
