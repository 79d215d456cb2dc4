"""The errors that blame the caller's input. Any other `ValueError` or `TypeError` is a fault of ours."""


class InputError(ValueError):
    """An argument, a file or a checkpoint cannot be used. The message says why."""


class InputTypeError(TypeError):
    """An argument is of the wrong type."""


def one_line(error: BaseException) -> str:
    """Returns another library's error on one line, to quote as the cause in one of ours."""
    return " ".join(str(error).split()) or type(error).__name__


class PromptTooLongError(InputError):
    """A prompt does not fit the model's context."""
