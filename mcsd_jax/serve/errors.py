"""Errors in OpenAI's form, and a log of faults that holds no prompt."""

import contextlib
import traceback

from mcsd_jax.system.errors import InputError, InputTypeError, PromptTooLongError, one_line
from mcsd_jax.text.terminal import note

NOTHING_IS_STORED = "this server stores nothing, so send the whole conversation as input"


class ApiError(Exception):
    """A request has failed with this HTTP status. The message goes to its client, and nowhere else."""

    def __init__(
        self, status: int, message: str, code: str | None = None, *, param: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.message = message
        self.code = code
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def as_api_error(error: Exception) -> ApiError:
    """Converts an exception to the error that the client is sent. An unexpected one becomes a 500, and is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError | InputTypeError):
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
        return ApiError(400, one_line(error), code)
    log_fault(error)
    return ApiError(500, "the server has failed on this request; its log says where")


def log_fault(error: Exception) -> None:
    """Logs an unexpected exception's type and traceback, but not its message, which may quote a prompt."""
    place = "".join(traceback.format_tb(error.__traceback__))
    with contextlib.suppress(OSError):  # A log that is full or closed must not end the server.
        note(f"mcsd: a request failed with {type(error).__name__} at\n{place}")
