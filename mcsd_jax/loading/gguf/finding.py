"""From a name to a GGUF file on this machine: `model.gguf`, or `owner/repository:Q4_K_M`."""

import os
import re
from pathlib import Path

from mcsd_jax.loading.files import CheckpointError, Files, is_remote
from mcsd_jax.loading.gguf.file import PART, parts_of

_WITH_TYPE = re.compile(r"(?P<home>.{2,}):(?P<type>[\w.\-]+)")


def names_gguf(name: object) -> bool:
    if not isinstance(name, str | os.PathLike) or is_remote(name) or (path := Path(name).expanduser()).is_dir():
        return False
    return path.suffix.lower() == ".gguf" or path.is_file() or _WITH_TYPE.fullmatch(str(name)) is not None


def find_gguf(name: str | os.PathLike[str], revision: str | None = None) -> Path:
    """Returns the file's local path. From a repository, only that file and its other parts are downloaded."""
    if (path := Path(name).expanduser()).is_file():
        if path.suffix.lower() != ".gguf" and not _begins_as_gguf(path):
            raise CheckpointError(
                f"{name} is a file; give the folder that holds it and its config.json, or a GGUF file"
            )
        return path.absolute()  # A link is not followed, since the parts find each other by their names.
    if (asked := _WITH_TYPE.fullmatch(str(name))) is None:
        raise CheckpointError(f"there is no file {str(name)!r}; give its path, or a hub name like 'owner/model:Q4_K_M'")
    files = Files.at(asked["home"], revision, pin=False)
    models = model_files(files)
    ending = re.compile(rf"(.*[-./])?{re.escape(asked['type'].removesuffix('.gguf'))}\.gguf", re.IGNORECASE)
    # Beside "model-Q4_K_M" there may be a variant such as "model-UD-Q4_K_M", which has to be asked for by name.
    found = sorted((each for each in models if ending.fullmatch(PART.sub("", each))), key=lambda each: len(_stem(each)))
    if not found or (len(found) > 1 and len(_stem(found[0])) == len(_stem(found[1]))):
        raise CheckpointError(
            f"{asked['home']} has {'several GGUF files' if found else 'no GGUF file'} of the type {asked['type']}; "
            f"it has {', '.join(found or models) or 'none at all'}"
        )
    paths = [files.require(part) for part in parts_of(found[0])]
    return paths[0]


def model_files(files: Files) -> list[str]:
    """Lists the first part of each GGUF model in `files`, leaving out the projectors for images."""
    names = (name for name in files.names() if name.lower().endswith(".gguf") and "mmproj" not in name.lower())
    return sorted({parts_of(name)[0] for name in names})


def _stem(name: str) -> str:
    return PART.sub("", Path(name).name)


def _begins_as_gguf(path: Path) -> bool:
    """Recognises a file by its first bytes, since Ollama's files are named for their digests and have no suffix."""
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"
