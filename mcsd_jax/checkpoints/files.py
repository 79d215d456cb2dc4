"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import dataclasses
import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import errors, hf_hub_download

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


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or of a kind that cannot be read."""


@dataclasses.dataclass(frozen=True)
class Files:
    """Fetches files one by one, so that only those needed are downloaded."""

    location: str
    revision: str | None = None

    @classmethod
    def at(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Files":
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"a model's name must be a hub name or a folder, got {type(name).__name__}")
        path = Path(name).expanduser()
        if str(name) and path.is_dir():
            return cls(str(path.resolve()))
        if path.is_file():
            raise CheckpointError(f"{name} is a file; give the folder that holds it and its config.json")
        if isinstance(name, os.PathLike) or name.startswith((".", "/", "~")) or name.count("/") > 1 or not name:
            raise CheckpointError(f"there is no folder {str(name)!r}; give a folder, or a hub name like 'owner/model'")
        return cls(name, revision)

    @property
    def is_local(self) -> bool:
        return Path(self.location).is_absolute()

    def find(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the checkpoint has none."""
        relative = PurePosixPath(filename)
        if relative.is_absolute() or ".." in relative.parts:
            raise CheckpointError(f"{self.location} names the file {filename!r}, which is outside it")
        if self.is_local:
            path = Path(self.location, filename)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.location, filename, revision=self.revision))
        except errors.EntryNotFoundError:  # also what being offline without a copy looks like
            return None
        except errors.GatedRepoError:
            remedy = "is gated; accept its terms on its hub page, then run `hf auth login`"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            remedy = (
                "is neither a folder nor a model on the hub; check the name, or run `hf auth login` if it is private"
            )
        except errors.RevisionNotFoundError:
            remedy = f"has no revision {self.revision!r}"
        except errors.HfHubHTTPError as error:
            remedy = f"could not be downloaded: {str(error).strip().splitlines()[0]}"
        raise CheckpointError(f"{self.location} {remedy}")

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            hint = "copy or download it again" if self.is_local else "check the name, and that the hub can be reached"
            raise CheckpointError(f"cannot find {filename} of {self.location}; {hint}")
        return path


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in any Unicode encoding."""
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}); restore or download it again") from None
    if not isinstance(contents, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(contents).__name__}")
    return contents
