"""Folders of Orbax arrays that survive an interrupted save.

A folder holds `mcsd.json` and the one `save-N` folder that it names. A save fills the next such folder, and only
then replaces `mcsd.json`, in one step.
"""

import dataclasses
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mcsd_jax.checkpoints.files import CheckpointError, read_json
from mcsd_jax.sharding import on_first_process

MANIFEST = "mcsd.json"
VERSIONS = {"model": 1, "head": 1, "training": 1}

_SAVE = re.compile(r"save-([0-9]+)")


@dataclasses.dataclass(frozen=True)
class Saved:
    """The last complete save in a folder."""

    path: Path
    metadata: dict[str, Any]

    def restore(self, like: Any) -> Any:
        """The arrays, with the dtypes and shardings of `like`, a tree of `ShapeDtypeStruct`."""
        import orbax.checkpoint as ocp  # slow to import, and most runs never need it

        here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        placed = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding or here), like)
        try:
            with ocp.StandardCheckpointer() as checkpointer:
                arrays = checkpointer.restore(self.path / "arrays", placed)
        except Exception as error:  # Orbax passes on its storage layer's errors as they come
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
            raise CheckpointError(f"{self.path.parent} is damaged ({cause}); copy or save it again") from error
        return jax.tree.map(lambda array, spec: array if spec.sharding else _unpin(array), arrays, like)


def holds_save(folder: str | os.PathLike[str]) -> bool:
    return Path(folder, MANIFEST).is_file()


def open_save(folder: str | os.PathLike[str], kind: str) -> Saved:
    folder = Path(folder).expanduser().resolve()
    if not holds_save(folder):
        raise CheckpointError(f"{folder} holds no saved {kind}: it has no {MANIFEST}")
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format") != kind:
        raise CheckpointError(f"{folder} holds a {manifest.get('format')!r}, not a {kind}; use another folder")
    if manifest.get("version") != VERSIONS[kind]:
        raise CheckpointError(
            f"{folder} has {kind} format version {manifest.get('version')!r}, and this release reads "
            f"{VERSIONS[kind]}; upgrade mcsd-jax"
        )
    if not _SAVE.fullmatch(str(manifest.get("save"))) or not isinstance(manifest.get("metadata"), dict):
        raise CheckpointError(f"{folder / MANIFEST} is damaged; copy or save the folder again")
    return Saved(folder / manifest["save"], manifest["metadata"])


def check_destination(folder: str | os.PathLike[str], kind: str) -> Path:
    """The path that the next save in `folder` takes. Raises if the folder holds anything else."""
    folder = Path(folder).expanduser().resolve()
    if holds_save(folder):
        return folder / f"save-{int(open_save(folder, kind).path.name.removeprefix('save-')) + 1}"
    if folder.is_file() or any(not _SAVE.fullmatch(entry.name) for entry in folder.glob("[!.]*")):
        raise CheckpointError(f"{folder} already holds other files; save the {kind} to a new or empty folder")
    return folder / "save-1"


def save(
    folder: str | os.PathLike[str],
    kind: str,
    arrays: Any,
    metadata: Mapping[str, Any],
    add_files: Callable[[Path], None] = lambda _: None,
) -> None:
    """Replace the folder's save. Every process calls this, on a file system that they share."""
    import orbax.checkpoint as ocp

    path = check_destination(folder, kind)
    manifest = {"format": kind, "version": VERSIONS[kind], "save": path.name, "metadata": metadata}

    def begin() -> None:
        shutil.rmtree(path, ignore_errors=True)  # what an interrupted save left
        path.mkdir(parents=True)
        add_files(path)
        with (path / MANIFEST).open("w") as file:
            json.dump(manifest, file, indent=2)
            file.flush()
            os.fsync(file.fileno())

    def switch() -> None:
        (path / MANIFEST).replace(path.parent / MANIFEST)
        for older in path.parent.iterdir():
            if older != path and _SAVE.fullmatch(older.name):
                shutil.rmtree(older)

    on_first_process(begin)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "arrays", jax.tree.map(_global, arrays))
    on_first_process(switch)


def _global(array: jax.Array) -> Any:
    # Orbax refuses an array that each process holds alone, but takes the first process's copy from its host.
    return jax.device_get(array) if jax.process_count() > 1 and array.is_fully_addressable else array


def _unpin(array: jax.Array) -> jax.Array:
    """Orbax pins an array to its device, and then it could not join a computation on a mesh."""
    on_host = np.array(array)
    array.delete()  # so that only one array at a time exists twice
    return jax.device_put(on_host)
