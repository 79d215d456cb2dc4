"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import contextlib
import dataclasses
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from etils import epath
from huggingface_hub import errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, get_session

from mcsd_jax.system.errors import InputError, InputTypeError, one_line
from mcsd_jax.system.files import write_text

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
# A model would still load without one of these files, but would give other answers. So if we cannot tell whether one
# exists, as when offline, we raise an error.
_SETTINGS_FILES = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")
# We add this suffix to a file's name when we record, in the hub cache's `.no_exist` folder, that a commit lacks the
# file.
_ABSENT = ".mcsd-absent"


class CheckpointError(InputError):
    """A checkpoint is missing, damaged or of a kind that cannot be read."""


class UnsupportedTokenizerError(CheckpointError):
    """A tokenizer's files are intact, but we cannot build it, for example because it needs remote code."""


def is_remote(name: str | os.PathLike[str]) -> bool:
    """Returns whether `name` is an address such as `gs://bucket/folder`."""
    return re.match(r"[A-Za-z][A-Za-z0-9+]+://", str(name)) is not None


@dataclasses.dataclass(frozen=True)
class Files:
    """A folder, or one commit of a hub repository. Files are downloaded one by one, when they are needed.

    `snapshot_download` is not used, since it falls back on a partial download when the hub cannot be reached.
    """

    location: str
    revision: str | None = None

    @classmethod
    def at(
        cls, name: str | os.PathLike[str], revision: str | None = None, *, pin: bool = True
    ) -> "Files":
        """Finds a local folder or a hub repository.

        With `pin`, this downloads a config to learn which commit `revision` is, so that all later files come from that
        commit.
        """
        if not isinstance(name, str | os.PathLike):
            raise InputTypeError(
                f"a model's name must be a hub name or a folder, got {type(name).__name__}"
            )
        path = Path(name).expanduser()
        if str(name) and path.is_dir():
            return cls(str(path.resolve()))
        if path.is_file():
            raise CheckpointError(
                f"{name} is a file; give the folder that holds it and its config.json"
            )
        if (
            isinstance(name, os.PathLike)
            or name.startswith((".", "/", "~"))
            or name.count("/") > 1
            or not name
        ):
            raise CheckpointError(
                f"there is no folder {str(name)!r}; give a folder, or a hub name like 'owner/model'"
            )
        moving = cls(name, revision)
        usual = ("config.json", ADAPTER_CONFIG, *TOKENIZER_FILES) if pin else ()
        first = next(filter(None, map(moving._download, usual)), None)
        # The hub's cache keeps each file in a folder that is named for its commit, so the path tells us the commit.
        return moving if first is None else cls(name, first.parent.name)

    def names(self) -> list[str]:
        """Lists all the files. If the hub cannot be reached, lists those that were downloaded before."""
        folder = Path(self.location)
        if not self.is_local:
            try:
                with _quiet_retries():
                    return hub.HfApi().list_repo_files(self.location, revision=self.revision)
            except Exception as error:  # Each layer of the network has errors of its own.
                try:
                    folder = Path(
                        hub.snapshot_download(
                            self.location,
                            revision=self.revision,
                            local_files_only=True,
                            allow_patterns=[],
                        )
                    )
                except (errors.LocalEntryNotFoundError, errors.HFValidationError):
                    raise CheckpointError(
                        f"{self.location} {self._remedy(error, 'its list of files')}"
                    ) from None
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    @property
    def is_local(self) -> bool:
        return Path(self.location).is_absolute()

    def find(self, filename: str) -> Path | None:
        """Returns the file's local path, or None if the checkpoint has no such file. Raises if we cannot tell which, as
        when the hub is unreachable.
        """
        relative = PurePosixPath(filename)
        if relative.is_absolute() or ".." in relative.parts:
            raise CheckpointError(
                f"{self.location} names the file {filename!r}, which is outside it"
            )
        if self.is_local:
            path = Path(self.location, filename)
            if path.is_symlink() and not path.exists():
                raise CheckpointError(f"{path} is a broken link; copy or download it again")
            return path if path.is_file() else None
        if (known := self._cached(filename)) is not None:
            # For a file that the commit is known to lack, the hub's cache returns a marker in place of a path.
            return Path(known) if isinstance(known, str) else None
        if not hub.constants.HF_HUB_OFFLINE:
            return self._download(filename)
        # Every repository has a .gitattributes, which we never fetch. If it is cached, the whole repository was
        # downloaded, so a file that is not cached does not exist.
        is_whole = isinstance(self._cached(".gitattributes"), str)
        if filename in _SETTINGS_FILES and not is_whole and not self._was_absent(filename):
            raise CheckpointError(
                f"HF_HUB_OFFLINE is set, and {self.location} may have a {filename} that was never downloaded; "
                "load the model once without that setting, or give the folder that holds its files"
            )
        return None

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            hint = (
                "copy or download it again"
                if self.is_local
                else "check the name, and that the hub can be reached"
            )
            raise CheckpointError(f"cannot find {filename} of {self.location}; {hint}")
        return path

    def needs_download(self, filename: str) -> bool:
        return (
            not self.is_local
            and not hub.constants.HF_HUB_OFFLINE
            and self._cached(filename) is None
        )

    def first_bytes(self, filename: str, size: int) -> bytes | None:
        """Fetches the first bytes of a file on the hub. Returns None on any failure, which the full download will
        then report.
        """
        url = hub.hf_hub_url(self.location, filename, revision=self.revision)
        headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
        timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            # The response is streamed, since a mirror may ignore the range and send the whole file.
            with get_session().stream(
                "GET", url, headers=headers, timeout=timeout, follow_redirects=True
            ) as response:
                response.raise_for_status()
                return next(response.iter_bytes(size), b"")
        except Exception:  # Each layer of the network has errors of its own.
            return None

    def _download(self, filename: str) -> Path | None:
        try:
            with _quiet_retries():
                return Path(hub.hf_hub_download(self.location, filename, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # Each layer of the network has errors of its own.
            answers = (getattr(each, "response", None) for each in (error, error.__cause__))
            # A mirror of the hub reports a missing file with a plain 404, which the client does not turn into
            # `RemoteEntryNotFoundError`. So we look for that status ourselves, and treat the file as absent.
            is_absent = any(getattr(answer, "status_code", None) == 404 for answer in answers)
            if not isinstance(
                error,
                errors.RepositoryNotFoundError
                | errors.RevisionNotFoundError
                | errors.HFValidationError,
            ):
                if is_absent:
                    self._note_absent(filename)
                if is_absent or self._was_absent(filename):
                    return None
            raise CheckpointError(f"{self.location} {self._remedy(error, filename)}") from None

    def _note_absent(self, filename: str) -> None:
        """Records in the hub's cache that a mirror lacks this file, so that an offline run knows it too.

        The hub's client does not record a plain 404. We add our own suffix, so that other libraries do not rely on our
        record.
        """
        repository = Path(
            hub.constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.location, repo_type="model")
        )
        with contextlib.suppress(OSError):  # The cache may be read-only.
            write_text(
                repository / ".no_exist" / (self.revision or "main") / f"{filename}{_ABSENT}", ""
            )

    def _was_absent(self, filename: str) -> bool:
        return any(
            self._cached(name) is hub._CACHED_NO_EXIST
            for name in (filename, f"{filename}{_ABSENT}")
        )

    def _cached(self, filename: str) -> object:
        return hub.try_to_load_from_cache(self.location, filename, revision=self.revision)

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


def read_json(path: Path | epath.Path) -> dict[str, Any]:
    """Reads a JSON object, in any Unicode encoding."""
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is not valid JSON ({error}); restore or download it again"
        ) from None
    if not isinstance(contents, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(contents).__name__}")
    return contents


@contextlib.contextmanager
def _quiet_retries() -> Iterator[None]:
    """Silences the hub client's warning for each failed try, since our own error gives the cause once."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR if level == logging.WARNING else level)
    try:
        yield
    finally:
        logger.setLevel(level)
