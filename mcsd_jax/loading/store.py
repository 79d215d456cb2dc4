"""Folders of Orbax arrays that survive an interrupted save.

A folder holds `mcsd.json` and the one `save-N` folder that it names. A save fills the next such folder, and only
then replaces `mcsd.json`, atomically. A save first writes a list of its files, and we delete only files on such a list.
Orbax's `CheckpointManager` is not used, since it deletes an old step whole, with any file that a user put there.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jaxtyping import PyTree

from mcsd_jax.loading.files import TOKENIZER_FILES, CheckpointError, is_remote, read_json
from mcsd_jax.system.errors import one_line
from mcsd_jax.system.hosts import agreed_json, on_first_process
from mcsd_jax.system.locks import locked_folder

MANIFEST = "mcsd.json"
# The format version that we write for each kind of save. We also read every earlier version.
VERSIONS = {"model": 1, "head": 2, "training": 1, "drafter": 1}

_SAVE = re.compile(r"save-([0-9]+)")
_ARRAYS = "arrays"
_WRITTEN = ".mcsd-written"
# Early releases wrote no list of a save's files. Such a save may hold any of these.
_UNLISTED = ("config.json", "generation_config.json", *TOKENIZER_FILES)

Name = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Saved:
    """The last complete save in a folder."""

    path: epath.Path
    metadata: dict[str, Any]

    @property
    def local_files(self) -> Path:
        """A local folder with the save's other files, such as its config. For a save in a bucket, this is a
        downloaded copy.
        """
        return Path(_fetched(self.path).name if is_remote(self.path) else self.path)

    def one_by_one(
        self, like: Mapping[str, jax.ShapeDtypeStruct]
    ) -> Iterator[tuple[str, jax.Array]]:
        return ((name, self.restore({name: spec}, part=True)[name]) for name, spec in like.items())

    def restore(self, like: PyTree, *, part: bool = False) -> PyTree:
        """Reads the arrays with the dtypes and shardings of `like`.

        Unless `part` is set, `like` must list every saved array.
        """
        import orbax.checkpoint as ocp  # It is slow to import, and most runs never need it.

        here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        placed = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding or here), like
        )
        try:
            with ocp.PyTreeCheckpointer() if part else ocp.StandardCheckpointer() as checkpointer:
                each = ocp.checkpoint_utils.construct_restore_args(placed)
                options = {"restore_args": each, "partial_restore": True} if part else {}
                arrays = checkpointer.restore(self.path / _ARRAYS, placed, **options)
        except Exception as error:  # Orbax passes on its storage layer's errors as they come.
            cause = one_line(error)[:200]
            raise CheckpointError(
                f"{self.path.parent} is damaged ({cause}); copy or save it again"
            ) from error
        return jax.tree.map(
            lambda array, spec: array if spec.sharding else _unpin(array), arrays, like
        )


def place(folder: Name) -> epath.Path:
    """Returns the absolute path of a folder on this machine, or of one in a bucket."""
    if not is_remote(folder):
        return epath.Path(Path(folder).expanduser().resolve())
    if not str(folder).startswith(("gs://", "s3://")):
        raise CheckpointError(
            f"{folder} is neither a folder nor in a bucket; give a path, or one that begins gs://"
        )
    return epath.Path(folder)


def holds_save(folder: Name) -> bool:
    return (is_remote(folder) or Path(folder).expanduser().is_dir()) and (
        place(folder) / MANIFEST
    ).exists()


def kind_of(folder: Name) -> str | None:
    """Returns the kind of the folder's save, such as "model" or "head", or None if it has no save."""
    return read_json(place(folder) / MANIFEST).get("format") if holds_save(folder) else None


def open_save(name: Name, kind: str) -> Saved:
    folder = place(name)
    if not holds_save(folder):
        raise CheckpointError(f"{folder} holds no saved {kind}: it has no {MANIFEST}")
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format") != kind:
        raise CheckpointError(
            f"{folder} holds a {manifest.get('format')!r}, not a {kind}; use another folder"
        )
    if manifest.get("version") not in range(1, VERSIONS[kind] + 1):
        raise CheckpointError(
            f"{folder} has {kind} format version {manifest.get('version')!r}, and this release reads "
            f"{VERSIONS[kind]}; upgrade mcsd-jax"
        )
    if not _SAVE.fullmatch(str(manifest.get("save"))) or not isinstance(
        manifest.get("metadata"), dict
    ):
        raise CheckpointError(f"{folder / MANIFEST} is damaged; copy or save the folder again")
    return Saved(folder / manifest["save"], manifest["metadata"])


def check_destination(folder: Name, kind: str) -> None:
    """Raises if `folder` holds anything but a save of this `kind`."""

    def look(path: epath.Path) -> None:
        if holds_save(path):
            open_save(path, kind)
        elif path.exists() and not (path.is_dir() and all(map(_is_harmless, path.iterdir()))):
            raise CheckpointError(
                f"{path} already holds other files; save the {kind} to a new or empty folder"
            )

    on_first_process(look, place(folder))


def reserved(folder: Name, kind: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context that locks `folder`, so that no other run saves there meanwhile."""
    check_destination(folder, kind)
    # A cloud bucket has no file locks, so it is left unlocked.
    return locked_folder(None if is_remote(folder) else Path(place(folder)))


def save(
    destination: Name,
    kind: str,
    arrays: PyTree,
    metadata: Mapping[str, Any],
    add_files: Callable[[Path], None] = lambda _: None,
) -> None:
    """Replaces the folder's save. Every process calls this, on a file system that they share.

    Args:
        add_files: fills a scratch folder with the files to go beside the arrays. If it raises, nothing has changed.
    """
    import orbax.checkpoint as ocp

    folder = place(destination)

    def begin() -> None:
        with tempfile.TemporaryDirectory() as scratch:
            add_files(Path(scratch))
            names = [
                file.relative_to(scratch).as_posix()
                for file in Path(scratch).rglob("*")
                if file.is_file()
            ]
            contents = {name: Path(scratch, name).read_bytes() for name in names}
        if previous is not None and previous.exists() and _written(previous) is None:
            _write(previous / _WRITTEN, json.dumps(_UNLISTED).encode())
        _remove_saves(folder, but=previous)
        manifest = {
            "format": kind,
            "version": VERSIONS[kind],
            "save": path.name,
            "metadata": metadata,
        }
        for name, data in {_WRITTEN: json.dumps(names).encode(), **contents}.items():
            _write(path / name, data)
        _write(path / MANIFEST, json.dumps(manifest, indent=2).encode())

    def switch() -> None:
        (path / MANIFEST).replace(folder / MANIFEST)
        _remove_saves(folder, but=path)

    with reserved(folder, kind):
        previous = open_save(folder, kind).path if holds_save(folder) else None
        last_number = 0 if previous is None else int(previous.name.removeprefix("save-"))
        candidates = (f"save-{number}" for number in itertools.count(last_number + 1))
        path = folder / agreed_json(
            next(name for name in candidates if not (folder / name).exists())
        )
        on_first_process(begin)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path / _ARRAYS, jax.tree.map(_global, arrays))
        on_first_process(switch)


def _written(save: epath.Path) -> list[str] | None:
    """Lists the files that we wrote in `save` beside the arrays, or returns None if we did not make that folder."""
    if not _SAVE.fullmatch(save.name) or Path(save).is_symlink() or not save.is_dir():
        return None
    if (save / _WRITTEN).exists():
        with contextlib.suppress(ValueError):
            return [
                name
                for name in json.loads((save / _WRITTEN).read_bytes())
                if not re.search(r"^/|\.\.", name)
            ]
        return []  # A run was interrupted while it wrote the list.
    with contextlib.suppress(CheckpointError):
        if (save / MANIFEST).exists() and read_json(save / MANIFEST).get("save") == save.name:
            return list(_UNLISTED)  # An earlier release was interrupted here.
    return None


def _is_harmless(entry: epath.Path) -> bool:
    """Returns whether `entry` is hidden, or was left by an interrupted save. Such an entry does not stop us from saving
    in its folder.
    """
    is_empty_save = _SAVE.fullmatch(entry.name) and entry.is_dir() and not any(entry.iterdir())
    return entry.name.startswith(".") or bool(is_empty_save) or _written(entry) is not None


def _remove_saves(folder: epath.Path, *, but: epath.Path | None) -> None:
    """Deletes our files from every `save-N` folder except `but`. The list of files goes last, so an interrupted removal
    can resume.
    """
    for save in list(folder.iterdir()) if folder.exists() else ():
        if save == but or (names := _written(save)) is None:
            continue
        for arrays in list(save.iterdir()):
            if re.fullmatch(rf"{_ARRAYS}(\.orbax-checkpoint-tmp.*)?", arrays.name):
                arrays.rmtree()
        for name in (*names, MANIFEST, _WRITTEN):
            (save / name).unlink(missing_ok=True)
        for emptied in sorted({(save / name).parent for name in (*names, _WRITTEN)}, reverse=True):
            # Removing the folder fails if a user has put a file of their own in it, and we then leave it.
            with contextlib.suppress(OSError, ValueError):
                emptied.rmdir()


def _write(path: epath.Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        if not is_remote(path):
            file.flush()
            os.fsync(file.fileno())


@functools.cache
def _fetched(save: epath.Path) -> tempfile.TemporaryDirectory[str]:
    copy = tempfile.TemporaryDirectory()
    for name in _written(save) or _UNLISTED:
        if (save / name).exists():
            _write(epath.Path(copy.name, name), (save / name).read_bytes())
    return copy


def _global(array: jax.Array) -> jax.Array | np.ndarray:
    # With several hosts, Orbax refuses a JAX array that is local to each host. It does accept a NumPy array, and saves
    # the first host's copy.
    return (
        jax.device_get(array) if jax.process_count() > 1 and array.is_fully_addressable else array
    )


def _unpin(array: jax.Array) -> jax.Array:
    """Returns an uncommitted copy. Orbax commits an array to one device, where it cannot join a program on a mesh."""
    on_host = np.array(array)
    # Freeing the original now means that only one array at a time is ever held twice.
    array.delete()
    return jax.device_put(on_host)
