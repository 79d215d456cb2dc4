"""From a name to a GGUF file on this machine: `model.gguf`, or `owner/repository:Q4_K_M`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from mcsd_jax.loading.files import CheckpointError, Files, is_remote
from mcsd_jax.loading.gguf.config import check_architecture
from mcsd_jax.loading.gguf.file import (
    GGUF,
    PART,
    IncompleteHeaderError,
    parts_of,
    read_header,
    unsupported_type,
)

_WITH_TYPE = re.compile(r"(?P<home>.{2,}):(?P<type>[\w.\-]+)")
# GGUF files that hold no language model: a projector for images, a drafter, or the quantiser's importance matrix.
_NO_MODEL = re.compile(r".*mmproj.*|(mtp|dflash|eagle3|dspark)-.*|imatrix.*", re.IGNORECASE)
_HEAD = "mtp-"  # The name of a file that holds only a multi-token head begins with this.
# Quantisation types, as a file's name spells them, whose tensors we cannot read.
_UNSUPPORTED_MIXTURE = re.compile(
    r"(?<![a-z\d])(IQ[123]_[A-Z]+|TQ[12]_0|Q[12]_0|Q4_0_[48]_[48]|NVFP4)(?![a-z\d])", re.IGNORECASE
)
# To read a remote file's header, we fetch its first bytes at each of these sizes in turn, until the header fits. A
# header with the largest vocabulary takes about 16 MB.
_HEADER_SIZES = (2**16, 2**23, 2**25)


def names_gguf(name: object) -> bool:
    """Returns whether `name` refers to a GGUF file, by a path or as `owner/repository:TYPE`."""
    if not isinstance(name, str | os.PathLike) or is_remote(name):
        return False
    path = Path(name).expanduser()
    if path.is_dir():
        return False
    return (
        path.suffix.lower() == ".gguf"
        or path.is_file()
        or _WITH_TYPE.fullmatch(str(name)) is not None
    )


def find_gguf(
    name: str | os.PathLike[str], revision: str | None = None, *, any_architecture: bool = False
) -> Path:
    """Returns the file's local path. From a repository, only that file and its other parts are downloaded."""
    if (path := Path(name).expanduser()).is_file():
        if path.suffix.lower() != ".gguf" and not _begins_as_gguf(path):
            raise CheckpointError(
                f"{name} is a file; give the folder that holds it and its config.json, or a GGUF file"
            )
        # We do not resolve symlinks, since a split model's other parts are found by name, beside the link.
        return path.absolute()
    if (asked := _WITH_TYPE.fullmatch(str(name))) is None:
        raise CheckpointError(
            f"there is no file {str(name)!r}; give its path, or a hub name like 'owner/model:Q4_K_M'"
        )
    files = Files.at(asked["home"], revision, pin=False)
    parts = parts_of(_choose(files, asked["type"]))
    for part in parts:
        if files.needs_download(part):
            header = _check_types(files, part, asked["type"])
            if header is not None and part == parts[0] and not any_architecture:
                check_architecture(header)
    paths = [files.require(part) for part in parts]
    return paths[0]


def model_files(files: Files, *, heads: bool = False) -> list[str]:
    """Lists the GGUF models in `files`, naming a split model by its first file. With `heads`, lists the files of
    multi-token heads instead.
    """

    def is_wanted(filename: str) -> bool:
        return filename.startswith(_HEAD) if heads else not _NO_MODEL.fullmatch(filename)

    names = (name for name in files.names() if name.lower().endswith(".gguf"))
    return sorted(
        {parts_of(name)[0] for name in names if is_wanted(PurePosixPath(name).name.lower())}
    )


def _choose(files: Files, asked: str) -> str:
    """Returns the file, or the first of the split files, of the one model with the quantisation type `asked`, such as
    "Q4_K_M".

    "mtp-Q8_0" asks for a multi-token head's file.
    """
    is_head = asked.lower().startswith(_HEAD)
    models = model_files(files, heads=is_head)
    found = _of_type(models, asked[len(_HEAD) :] if is_head else asked)
    if not found:
        raise CheckpointError(
            f"{files.location} has no GGUF file of the type {asked}; it has {', '.join(models) or 'none at all'}"
        )
    # Beside "model-Q4_K_M" there may be a variant such as "model-UD-Q4_K_M", which has to be asked for by name.
    plain = [
        name for name in found if all(set(_words(name)) <= set(_words(other)) for other in found)
    ]
    # A repository may have the same model both as one file and split in parts. We prefer the one file.
    chosen = [name for name in plain if not PART.search(name)] or plain
    if len(chosen) != 1:
        raise CheckpointError(
            f"{files.location} has several GGUF files of the type {asked}; "
            f"put more of the name of one after the colon. It has {', '.join(found)}"
        )
    return chosen[0]


def _of_type(models: Sequence[str], asked: str) -> list[str]:
    """Returns the files whose names end in the quantisation type `asked`. If none does, returns those that have it
    earlier in the name, as "m-Q4_K_M-imat" does.
    """
    word = re.escape(PART.sub("", asked).removesuffix(".gguf"))
    # An underscore after the type would make another type: "Q6_K" must not find "Q6_K_L".
    for pattern in (rf"(^|[-./]){word}\.gguf$", rf"(^|[-./_]){word}([-./]|_imat)"):
        if found := [
            name for name in models if re.search(pattern, PART.sub("", name), re.IGNORECASE)
        ]:
            return found
    return []


def _words(name: str) -> list[str]:
    return re.split(r"[-.]", PART.sub("", PurePosixPath(name).name).lower())


def _check_types(files: Files, filename: str, asked: str) -> GGUF | None:
    """Fetches only a remote file's header, to raise before a long download if it has a tensor type that we cannot read.

    The file's name is not enough, since a mixture such as "UD-Q2_K_XL" holds tensors of several types. Returns the
    header, or None if it could not be fetched.
    """
    path = Path(files.location, filename)
    if mixture := _UNSUPPORTED_MIXTURE.search(asked):
        raise unsupported_type(str(path), mixture[0].upper())
    for size in _HEADER_SIZES:
        start = files.first_bytes(filename, size)
        if start is None:
            break
        try:
            return read_header(path, start)
        except IncompleteHeaderError:
            if len(start) < size:
                raise
    return None


def _begins_as_gguf(path: Path) -> bool:
    """Recognises a file by its first bytes, since Ollama's files are named for their digests and have no suffix."""
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"
