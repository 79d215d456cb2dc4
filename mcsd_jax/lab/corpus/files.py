"""Where a corpus keeps each text's arrays.

A corpus folder holds `answers.json`, which says what it was made from, and a subfolder for each part: `texts`,
`hidden`, and `states-...` for each choice of layers. A part has one file for each text, so a step reads only its own.
"""

import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from mcsd_jax.system.errors import InputError
from mcsd_jax.system.files import replacing

VERSION = 2
RECORD = "answers.json"
TEXTS = "texts"
HIDDEN = "hidden"


def states_part(layers: tuple[int, ...]) -> str:
    return "-".join(map(str, ("states", *layers)))


def file_of(folder: Path, part: str, index: int) -> Path:
    return folder / part / f"{index // 1000:04}" / f"{index % 1000:03}.npz"


def read_arrays(path: Path, *names: str) -> list[np.ndarray]:
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return [arrays[name] for name in names]
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError):
        raise InputError(f"{path} is damaged; delete it, and it is made again") from None


def write_arrays(path: Path, arrays: dict[str, ArrayLike]) -> None:
    with replacing(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
