"""Who may reach the server: programs on this machine, or those that have the key, and never a web page."""

import contextlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Mapping

from mcsd_jax.serve.errors import ApiError
from mcsd_jax.system.errors import InputError, one_line

_LOOPBACK_HOST = re.compile(r"(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)


def bind(host: str, port: int, api_key: str | None) -> socket.socket:
    """Returns a listening socket, which reserves the port. Any address but loopback needs an API key."""
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise InputError("the API key must be printable ASCII, with no spaces, and not empty")
    try:
        found = socket.getaddrinfo(host, port, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(
                f"other machines can reach {host}; set --api-key or MCSD_API_KEY to serve there"
            )
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            # Elsewhere SO_REUSEADDR only allows a quick restart, but on Windows it lets two servers share a port.
            listener.setsockopt(
                socket.SOL_SOCKET, getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR), 1
            )
            listener.bind(address)
            listener.listen()
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host!r}, port {port}: {one_line(error)}") from None
    return listener


def check_access(
    method: str, headers: Mapping[str, str], api_key: str | None, *, is_public: bool
) -> None:
    """Raises unless the request may go on. `is_public` says that its path needs no key."""
    if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        raise ApiError(403, "requests from web pages are refused", "forbidden_origin")
    # This stops DNS rebinding: a web page whose domain points at this machine sends that domain as its Host.
    if api_key is None and not _LOOPBACK_HOST.fullmatch(headers.get("host", "")):
        raise ApiError(
            403,
            "without an API key, the Host header must be localhost or 127.0.0.1",
            "forbidden_host",
        )
    if api_key is not None and not is_public:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode(), api_key.encode()):
            raise ApiError(
                401,
                "the API key is missing or wrong; send Authorization: Bearer KEY",
                "invalid_api_key",
            )
    # Requiring JSON keeps web pages out: a browser sends JSON to another site only after a CORS preflight, which this
    # server never grants.
    if (
        method == "POST"
        and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json"
    ):
        raise ApiError(415, "Content-Type must be application/json")
