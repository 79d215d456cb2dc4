"""Reading text files as people save them, and writing files whole or not at all."""

import codecs
import contextlib
import gzip
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

# UTF-32's marks come first, since they begin as UTF-16's do.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: Path) -> str:
    """A file in Unicode or Windows-1252, gzipped or not, with its line ends as `\\n`."""
    data = path.read_bytes()
    try:
        text = _decode(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise ValueError(f"{path} is a truncated or damaged gzip file") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not valid text at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not a text file: it holds NUL bytes")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding)
    if data.count(0) > len(data) // 4:  # UTF-16 without its mark
        return data.decode("utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        # A file that has some valid multi-byte characters is damaged UTF-8, and would only be garbled.
        if not data.decode("utf-8", "ignore").isascii():
            raise
        return data.decode("cp1252")
