"""A corpus on disk: texts, and the target's hidden states along them."""

import dataclasses
import enum
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, UInt16

from mcsd_jax.lab.corpus import files, migration
from mcsd_jax.lab.corpus.identity import model_code_identity
from mcsd_jax.lab.corpus.states import Answers, Text, stack_padded, teacher_force
from mcsd_jax.loading.files import read_json
from mcsd_jax.loading.identity import digest, model_identity, require_same_run
from mcsd_jax.models.protocol import Model
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.files import write_json
from mcsd_jax.system.hosts import agreed, agreed_json, on_first_process


class Split(enum.Enum):
    """What a text is used for.

    Of every 8 texts, one is held out, one calibrates an acceptance head, and six are trained on. Whole texts are
    assigned, not tokens, since the tokens of one answer are correlated.
    """

    TRAINING = enum.auto()
    HELD_OUT = enum.auto()
    CALIBRATION = enum.auto()

    @classmethod
    def of(cls, index: int) -> "Split":
        return {1: cls.HELD_OUT, 2: cls.CALIBRATION}.get(index % 8, cls.TRAINING)


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Numbered texts on disk, each a prompt and its answer.

    The target's hidden states along a text are computed when they are first needed, and then stored too.

    The caller holds the lock of the work folder while it uses a corpus, and every host makes the same calls.

    Attributes:
        record: the contents of `answers.json`.
        size: the number of texts.
        layers: the target's layers whose inputs a drafter reads, or None if no drafter reads this corpus.
    """

    path: Path
    target: Model
    record: Mapping[str, Any]
    size: int
    layers: tuple[int, ...] | None

    @classmethod
    def open(
        cls,
        path: Path,
        target: Model,
        settings: Mapping[str, Any],
        size: int,
        layers: tuple[int, ...] | None,
        *,
        verifier: str | None = None,
    ) -> "Corpus":
        """Opens the corpus in `path`, or creates an empty one.

        Raises if the stored corpus was made with another target or other `settings`.
        """
        settings = {**settings, "target_identity_sha256": model_identity(target)}
        if code := model_code_identity(target):
            settings["target_code_identity_sha256"] = code
        new = {"version": files.VERSION, "settings": settings, "group_size": 64}
        stored = read_json(path / files.RECORD) if agreed((path / files.RECORD).exists()) else None
        record = migration.current_record(path, stored, new)
        if stored is None and verifier:
            record = {**record, "verifier": verifier}
        if record.get("version") != files.VERSION:
            raise InputError(
                f"{path} has format version {record.get('version')!r}; upgrade mcsd-jax"
            )
        if any(not isinstance(record.get(name), type(value)) for name, value in new.items()):
            raise InputError(f"{path / files.RECORD} is damaged; use a new folder")
        require_same_run(
            record["settings"],
            settings,
            place=path,
            remedy="use the same settings, or a new folder",
        )
        on_first_process(write_json, path / files.RECORD, record)
        on_first_process(migration.convert_files, path, record)
        return cls(path, target, record, size, layers)

    @property
    def verifier(self) -> str:
        """The verification rule under which the answers were sampled.

        A plan with the `coupled` rule can be replayed only on answers that were sampled under `coupled`.
        """
        return self.record.get("verifier", "without_replacement")

    def missing(self) -> list[int]:
        """Returns the indices of the texts that have not been added yet."""
        return agreed_json(
            [index for index in range(self.size) if not self._file(files.TEXTS, index).exists()]
        )

    def add(self, index: int, text: Text) -> None:
        on_first_process(self._replace_text, index, text)

    def text(self, index: int) -> Text:
        tokens, start = files.read_arrays(self._file(files.TEXTS, index), "tokens", "start")
        return Text(tokens, int(start))

    def indices(self, *splits: Split) -> list[int]:
        return [index for index in range(self.size) if Split.of(index) in splits]

    def groups(self) -> list[list[int]]:
        """Divides the texts' indices into groups whose prompts have similar lengths.

        An acceptance head's training examples are stored as one file per group.
        """
        order = np.argsort(self._bounds[:, 0], kind="stable").tolist()
        size = self.record["group_size"]
        return [order[first : first + size] for first in range(0, self.size, size)]

    def longest(self) -> int:
        """Returns the number of tokens in the longest text."""
        return int(self._bounds[:, 1].max())

    def answers(self, indices: Sequence[int], min_width: int = 1) -> Answers:
        """Returns the texts with these `indices` as a padded batch.

        Its width is at least `min_width`, and is rounded up to a multiple of 128, so that few shapes are compiled.
        """
        texts = [self.text(index) for index in indices]
        starts, ends = np.array([[text.start, len(text.tokens)] for text in texts], np.int32).T
        width = 128 * math.ceil(max(min_width, ends.max()) / 128)
        sequences = stack_padded([text.tokens for text in texts], width, fill=-1)
        hidden = [self._computed(files.HIDDEN, index, "hidden") for index in indices]
        padded = stack_padded(hidden, self.record["settings"]["max_new_tokens"])
        return Answers(sequences, starts, ends - starts, padded, np.array(indices))  # type: ignore[arg-type]

    def states(
        self, indices: Sequence[int], width: int
    ) -> UInt16[np.ndarray, "batch width packed"]:
        """Returns the target's hidden states at `layers` for these texts, packed as `states_of` describes."""
        assert self.layers is not None
        return stack_padded(
            [self._computed(files.states_part(self.layers), i, "states") for i in indices], width
        )

    def stage_folder(
        self, stage: str, settings: Mapping[str, Any], draft: Model | None = None
    ) -> Path:
        """Returns the folder for a later `stage` of work on this corpus, such as "examples" or "training".

        The folder's name has a digest of the corpus, the `settings` and any `draft`. Runs with other settings thus
        share the answers, which are costly, but never each other's later files.
        """
        made_from = [self.record, sorted(settings.items()), draft and model_identity(draft)]
        if draft is not None and (code := model_code_identity(draft)):
            made_from.append(code)
        folder = self.path.with_name(f"{stage}-{digest(made_from)}")
        migration.adopt_stage(self.path, self.record, stage, settings, draft, folder)
        return folder

    @functools.cached_property
    def _bounds(self) -> Int[np.ndarray, "texts 2"]:
        """The positions at which each answer starts and ends."""
        return np.array(
            [[text.start, len(text.tokens)] for text in map(self.text, range(self.size))]
        )

    def _computed(self, part: str, index: int, name: str) -> np.ndarray:
        """Reads the array `name` from one text's file in the subfolder `part`.

        If the file is missing, the target runs over the text to make it.
        """
        if not agreed(self._file(part, index).exists()):
            hidden, states = teacher_force(self.target, self.text(index), self.layers or ())
            on_first_process(self._add_states, index, hidden, states)
        return files.read_arrays(self._file(part, index), name)[0]

    def _add_states(self, index: int, hidden: np.ndarray, states: np.ndarray) -> None:
        if not self._file(files.HIDDEN, index).exists():
            files.write_arrays(self._file(files.HIDDEN, index), {"hidden": hidden})
        if self.layers is not None:
            files.write_arrays(
                self._file(files.states_part(self.layers), index), {"states": states}
            )

    def _replace_text(self, index: int, text: Text) -> None:
        # A regenerated text may differ from the old one, so any hidden states that were stored for this index are
        # deleted.
        for part in self.path.iterdir():
            if part.is_dir():
                self._file(part.name, index).unlink(missing_ok=True)
        files.write_arrays(self._file(files.TEXTS, index), text._asdict())

    def _file(self, part: str, index: int) -> Path:
        return files.file_of(self.path, part, index)
