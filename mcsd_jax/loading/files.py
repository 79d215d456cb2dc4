"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import contextlib
import dataclasses
import json
import logging
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from mcsd_jax.system.errors import InputError, InputTypeError, one_line

ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)


class CheckpointError(InputError):
    """A checkpoint is missing, damaged or of a kind that cannot be read."""


def is_remote(name: str | os.PathLike[str]) -> bool:
    """Whether it is an address such as `gs://bucket/folder`."""
    return re.match(r"[A-Za-z][A-Za-z0-9+]+://", str(name)) is not None


@dataclasses.dataclass(frozen=True)
class Files:
    """Fetches files one by one, so that only those needed are downloaded. On the hub, all are of one commit."""

    location: str
    revision: str | None = None

    @classmethod
    def at(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Files":
        if not isinstance(name, str | os.PathLike):
            raise InputTypeError(f"a model's name must be a hub name or a folder, got {type(name).__name__}")
        path = Path(name).expanduser()
        if str(name) and path.is_dir():
            return cls(str(path.resolve()))
        if path.is_file():
            raise CheckpointError(f"{name} is a file; give the folder that holds it and its config.json")
        if isinstance(name, os.PathLike) or name.startswith((".", "/", "~")) or name.count("/") > 1 or not name:
            raise CheckpointError(f"there is no folder {str(name)!r}; give a folder, or a hub name like 'owner/model'")
        moving = cls(name, revision)
        first = next(filter(None, map(moving._download, ("config.json", ADAPTER_CONFIG, *TOKENIZER_FILES))), None)
        return moving if first is None else cls(name, first.parent.name)  # the hub's cache has a folder per commit

    @classmethod
    def listed(cls, name: str, revision: str | None = None) -> "Files":
        """As `at`, for a repository that may have no config."""
        is_folder = Path(name).expanduser().is_dir() or name.startswith((".", "/", "~")) or name.count("/") > 1
        return cls.at(name) if is_folder else cls(name, revision)

    def names(self) -> list[str]:
        """Those of all its files. If the hub cannot be reached, they are those that were downloaded before."""
        folder = Path(self.location)
        if not self.is_local:
            try:
                with _quiet_retries():
                    return hub.HfApi().list_repo_files(self.location, revision=self.revision)
            except Exception as error:  # each layer of the network has errors of its own
                try:
                    folder = Path(
                        hub.snapshot_download(
                            self.location, revision=self.revision, local_files_only=True, allow_patterns=[]
                        )
                    )
                except (errors.LocalEntryNotFoundError, errors.HFValidationError):
                    raise CheckpointError(f"{self.location} {self._remedy(error, 'its list of files')}") from None
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    @property
    def is_local(self) -> bool:
        return Path(self.location).is_absolute()

    def find(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the checkpoint has none. Raises if the hub does not say."""
        relative = PurePosixPath(filename)
        if relative.is_absolute() or ".." in relative.parts:
            raise CheckpointError(f"{self.location} names the file {filename!r}, which is outside it")
        if self.is_local:
            path = Path(self.location, filename)
            if path.is_symlink() and not path.exists():
                raise CheckpointError(f"{path} is a broken link; copy or download it again")
            return path if path.is_file() else None
        if (known := hub.try_to_load_from_cache(self.location, filename, revision=self.revision)) is not None:
            return Path(known) if isinstance(known, str) else None  # it remembers what a commit lacks, too
        if hub.constants.HF_HUB_OFFLINE:
            warnings.warn(f"offline, so going on without {filename}, which {self.location} may have", stacklevel=2)
            return None
        return self._download(filename)

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            hint = "copy or download it again" if self.is_local else "check the name, and that the hub can be reached"
            raise CheckpointError(f"cannot find {filename} of {self.location}; {hint}")
        return path

    def _download(self, filename: str) -> Path | None:
        try:
            with _quiet_retries():
                return Path(hub.hf_hub_download(self.location, filename, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # each layer of the network has errors of its own
            answers = (getattr(each, "response", None) for each in (error, error.__cause__))
            is_absent = any(getattr(answer, "status_code", None) == 404 for answer in answers)  # as a mirror says it
            is_known = isinstance(
                error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError | errors.HFValidationError
            )
            if not is_known and (is_absent or self._is_known_to_lack(filename)):
                return None
            raise CheckpointError(f"{self.location} {self._remedy(error, filename)}") from None

    def _is_known_to_lack(self, filename: str) -> bool:
        return hub.try_to_load_from_cache(self.location, filename, revision=self.revision) is hub._CACHED_NO_EXIST

    def _remedy(self, error: Exception, wanted: str) -> str:
        if isinstance(error, errors.GatedRepoError):
            return "is gated; accept its terms on its hub page, then run `hf auth login`"
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return "is neither a folder nor a model on the hub; check the name, or run `hf auth login` if it is private"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"has no revision {self.revision!r}"
        cause = one_line(error.__cause__ or error)[:200] if error.args else "no answer"
        return (
            f"could not be downloaded, at {wanted} ({cause}); check that the hub can be reached, or set "
            "HF_HUB_OFFLINE=1 to use only what was downloaded before"
        )


def read_json(path: Any) -> dict[str, Any]:
    """A JSON object, in any Unicode encoding."""
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}); restore or download it again") from None
    if not isinstance(contents, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(contents).__name__}")
    return contents


@contextlib.contextmanager
def _quiet_retries() -> Iterator[None]:
    """The hub's client logs each failed try, and our error says it once."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR if level == logging.WARNING else level)
    try:
        yield
    finally:
        logger.setLevel(level)
