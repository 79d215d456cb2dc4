"""Reading text files in whatever encoding they were saved, and writing files atomically."""

import contextlib
import gzip
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mcsd_jax.system.errors import InputError


def read_text(path: Path, encoding: str | None = None) -> str:
    """Returns the text of a plain or gzipped file. Without an `encoding`, UTF-8, UTF-16 and UTF-32 are detected."""
    try:
        return decoded(path.read_bytes(), encoding)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def decoded(data: bytes, encoding: str | None = None) -> str:
    """Decodes a text file's bytes, which may be gzipped, and turns its line ends into `\\n`.

    UTF-8, UTF-16 and UTF-32 are detected. Any other `encoding` must be named.
    """
    remedy = "save it as UTF-8, or name a prompt file's encoding with --encoding, such as cp1252"
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        encoding = encoding or json.detect_encoding(data)
        text = data.decode(encoding)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise InputError("a truncated or damaged gzip file") from None
    except LookupError:
        raise InputError(
            f"there is no text encoding {encoding!r}; name one like utf-8, cp1251 or shift_jis"
        ) from None
    except UnicodeError as error:
        raise InputError(
            f"not valid {encoding} at byte {getattr(error, 'start', 0)}; {remedy}"
        ) from None
    if "\0" in text:
        raise InputError(f"not {encoding} text, since it holds NUL bytes; {remedy}")
    # A file that was concatenated from several may have a byte-order mark at the start of each part.
    return (
        text.removeprefix("\ufeff")
        .replace("\r\n", "\n")
        .replace("\r", "\n")
        .replace("\n\ufeff", "\n")
    )


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds `path` to any `OSError` that names no file, such as that of a write to a full disk."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or (str(path) if error.errno else None)
        raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file, which replaces `path` only once it has been written completely."""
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


def write_json(path: Path, contents: object) -> None:
    write_text(path, json.dumps(contents, indent=1) + "\n")
