"""Reading text files as people save them, and writing files whole or not at all."""

import contextlib
import gzip
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from mcsd_jax.system.errors import InputError

# The last stands for every legacy encoding, which the detector would otherwise take for UTF-16.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def read_text(path: Path, encoding: str | None = None) -> str:
    """A file, gzipped or not, with its line ends as `\\n`. Any but Unicode needs its `encoding`."""
    import chardet

    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise InputError(f"{path} is a truncated or damaged gzip file") from None
    sample = data.ljust(1) * (1 + 64 // (len(data) + 1))  # the detector wants more than a word
    name = (
        encoding or chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=len(sample))["encoding"] or "utf-8"
    )
    remedy = "save it as UTF-8, or name a prompt file's encoding with --encoding"
    try:
        text = data.decode(name).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"there is no text encoding {name!r}; name one like utf-8, cp1251 or shift_jis") from None
    except UnicodeError as error:
        raise InputError(f"{path} is not valid {name} at byte {getattr(error, 'start', 0)}; {remedy}") from None
    if "\0" in text:
        raise InputError(f"{path} is not {name} text: it holds NUL bytes; {remedy}")
    if not encoding and not name.lower().startswith("utf") and not text.isascii():
        raise InputError(
            f"{path} is not Unicode, and its encoding cannot be told for certain; {remedy}, such as cp1252"
        )
    # Files that were joined each bring a byte-order mark.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """The error of a failed write, as on a full disk, does not say which file it was."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or (str(path) if error.errno else None)
        raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with naming(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, contents: Any) -> None:
    write_text(path, json.dumps(contents, indent=1) + "\n")
