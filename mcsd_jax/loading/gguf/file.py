"""Reading the GGUF container: a header with the metadata and each tensor's offset, followed by the tensors' bytes."""

import dataclasses
import functools
import math
import mmap
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.loading.gguf.blocks import OTHER_TYPES, TYPES, BlockType
from mcsd_jax.loading.tensors import mapped

PART = re.compile(r"-(?P<number>\d{5})-of-(?P<count>\d{5})(?=\.gguf$)", re.IGNORECASE)
_STRING = 8
_ARRAY = 9
_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
REQUIRED = object()  # As a default, this makes a missing key an error.
# Ollama stores the vision and audio encoders, their projector and a multi-token head in the text model's file, under
# these prefixes. We skip those tensors.
_OTHER_NETWORKS = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")


class IncompleteHeaderError(CheckpointError):
    """A GGUF header runs past the end of the bytes that were read, because they are too few or are damaged."""


@dataclasses.dataclass(frozen=True)
class Stored:
    """Where a tensor lies in a GGUF file. `shape` is in NumPy's order, which is the reverse of GGUF's."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    type: BlockType

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return *self.shape[:-1], self.shape[-1] // self.type.weights * self.type.bytes

    def octets(self) -> np.ndarray:
        return mapped(self.path, self.offset, self.byte_shape, np.uint8)


@dataclasses.dataclass(frozen=True)
class GGUF:
    """The header of a model's file, or of all its parts, of which `path` is the first.

    Attributes:
        skipped: the names of the tensors that are no part of the text model.
    """

    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Stored]
    skipped: frozenset[str]

    @classmethod
    def open(cls, path: Path) -> "GGUF":
        """Reads the header. For a model in several parts, `path` may be any of them."""
        paths = [path.with_name(name) for name in parts_of(path.name)]
        if missing := [each for each in paths if not each.is_file()]:
            raise CheckpointError(
                f"{missing[0]} is missing, and is one of the model's {len(paths)} parts; download it"
            )
        parts = [_read(each, each.stat().st_mtime_ns, each.stat().st_size) for each in paths]
        metadata = parts[0].metadata
        tensors = {name: each for part in parts for name, each in part.tensors.items()}
        skipped = frozenset(name for part in parts for name in part.skipped)
        if (count := metadata.get("split.count") or 1) != len(parts):
            raise CheckpointError(
                f"{path} is one of {count} parts; keep them all in one folder, with names that end in "
                f"-00001-of-{count:0>5}.gguf and so on"
            )
        total = len(tensors) + len(skipped)
        if metadata.get("split.tensors.count", total) != total:
            raise CheckpointError(
                f"the parts of {path} are not of one model; download them all again"
            )
        return cls(paths[0], metadata, tensors, skipped)

    @property
    def architecture(self) -> str:
        return self.get("general.architecture")

    @property
    def vocab_size(self) -> int:
        """The rows of the embedding table, or in a file with no weights the number of tokens."""
        if embedding := self.tensors.get("token_embd.weight"):
            return embedding.shape[0]
        return len(self.get("tokenizer.ggml.tokens", ()))

    @property
    def head_layers(self) -> range:
        """The layers that are multi-token heads. They come after the language model's own."""
        count = self.get(f"{self.architecture}.block_count")
        return range(count - self.get(f"{self.architecture}.nextn_predict_layers", 0), count)

    @property
    def holds_only_head(self) -> bool:
        """Whether the file has a multi-token head but not the language model's layers, as llama.cpp's converter writes
        it with `--mtp`.
        """
        has_head = any(".nextn." in name for name in self.tensors)
        return has_head and not any(name.startswith("blk.0.") for name in self.tensors)

    def is_recurrent(self, layer: int) -> bool:
        return f"blk.{layer}.ssm_out.weight" in self.tensors

    def get(self, key: str, default: object = REQUIRED) -> Any:
        """Returns a value of the metadata."""
        if default is REQUIRED and key not in self.metadata:
            raise CheckpointError(
                f"{self.path} has no {key} in its metadata; convert the model again"
            )
        return self.metadata.get(key, default)


def parts_of(name: str) -> list[str]:
    """Returns the names of all the parts of the model that the file `name` belongs to."""
    if (found := PART.search(name)) is None:
        return [name]
    return [
        PART.sub(f"-{number:05}-of-{found['count']}", name)
        for number in range(1, max(int(found["count"]), 1) + 1)
    ]


def unsupported_type(holder: str, type_name: str) -> CheckpointError:
    return CheckpointError(
        f"{holder} has the type {type_name}, which is not supported; "
        f"choose a file with these: {', '.join(each.name for each in TYPES.values())}"
    )


def read_header(path: Path, contents: bytes | mmap.mmap) -> GGUF:
    """Reads the header from `contents`, which need only be the beginning of the file at `path`."""
    start = contents[:8]
    if start[:4] != b"GGUF":
        raise CheckpointError(
            f"{path} is no GGUF file: it begins with {start!r}; download it again"
        )
    if start[4:] not in (b"\2\0\0\0", b"\3\0\0\0") and len(start) == 8:
        raise CheckpointError(
            f"{path} is big-endian, or of a GGUF version other than 2 and 3; convert it again"
        )
    try:
        metadata, entries, end = _Header(contents).read()
        first = end + -end % metadata.get("general.alignment", 32)
    except (struct.error, LookupError, OverflowError, RecursionError, TypeError, ZeroDivisionError):
        raise IncompleteHeaderError(
            f"{path} is truncated or damaged, in its header; download it again"
        ) from None
    tensors = {}
    skipped = set()
    for name, shape, number, offset in entries:
        if name.startswith(_OTHER_NETWORKS):
            skipped.add(name)
            continue
        if number not in TYPES:
            raise unsupported_type(f"{path}: {name}", OTHER_TYPES.get(number, f"number {number}"))
        if not shape or shape[-1] % TYPES[number].weights:
            raise CheckpointError(
                f"{path} is damaged: {name} of shape {shape} cannot be {TYPES[number].name}"
            )
        tensors[name] = Stored(path, first + offset, shape, TYPES[number])
    return GGUF(path, metadata, tensors, frozenset(skipped))


# The header is cached, since the config, the tokenizer and the weights all need it. The file's modification time,
# `changed`, and its `size` are in the cache key, so that a replaced file is read again.
@functools.lru_cache(maxsize=4)
def _read(path: Path, changed: int, size: int) -> GGUF:
    if size == 0:  # An empty file cannot be mapped.
        return read_header(path, b"")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        header = read_header(path, contents)
    for name, stored in header.tensors.items():
        if (needed := stored.offset + math.prod(stored.byte_shape)) > size:
            raise CheckpointError(
                f"{path} is truncated: {name} ends at byte {needed:,}, and the file has {size:,}; download it again"
            )
    return header


class _Header:
    """A reader of the header. The `gguf` package takes several seconds to parse a vocabulary, so we do not use it."""

    def __init__(self, contents: bytes | mmap.mmap) -> None:
        self._contents = contents
        self._place = 8

    def read(self) -> tuple[dict[str, Any], list[tuple[Any, ...]], int]:
        """Returns the metadata; each tensor's name, shape, type and offset; and the header's length."""
        tensors, keys = self._numbers("QQ")
        metadata = {self._string(): self._value(*self._numbers("I")) for _ in range(keys)}
        entries = []
        for _ in range(tensors):
            name = self._string()
            (ndim,) = self._numbers("I")
            shape = self._numbers(f"{ndim}Q")[::-1]
            kind, offset = self._numbers("IQ")
            entries.append((name, shape, kind, offset))
        return metadata, entries, self._place

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        numbers = struct.unpack_from(f"<{codes}", self._contents, self._place)
        self._place += struct.calcsize(f"<{codes}")
        return numbers

    def _string(self) -> str:
        start = self._place + 8
        self._place = start + struct.unpack_from("<Q", self._contents, self._place)[0]
        if self._place > len(self._contents):
            raise IndexError
        return self._contents[start : self._place].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._numbers(_NUMBERS[kind])[0]
        kind, count = self._numbers("IQ")
        if kind in _NUMBERS:
            return list(self._numbers(f"{count}{_NUMBERS[kind]}"))
        return [self._value(kind) for _ in range(count)]
