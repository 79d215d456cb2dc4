"""The target's answers, kept on disk batch by batch.

Each answer is stored with the target's last hidden states. They are far smaller than its distributions, which
the output layer alone recovers, so training never runs the target's body again.
"""

import dataclasses
import enum
import hashlib
import json
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from tqdm.auto import tqdm

from mcsd_jax import hardware
from mcsd_jax.arrays import whole_number
from mcsd_jax.checkpoints.files import read_json
from mcsd_jax.decode.arguments import make_decoder, make_rows
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.result import Result
from mcsd_jax.decode.state import Rows
from mcsd_jax.draft.base import Context
from mcsd_jax.draft.plain import NoDrafter
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.models.scoring import hidden_width, text_prefixes
from mcsd_jax.pipeline.batches import pad_prompts, prompt_keys
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.pipeline.plan import Plan
from mcsd_jax.pipeline.prompts import Prompt
from mcsd_jax.sampling import Prefix, Sampling
from mcsd_jax.sharding import on_first_process, to_host
from mcsd_jax.textfiles import replacing, write_json

VERSION = 1


class Split(enum.Enum):
    """Whole prompts are set aside, since the tokens of one answer are alike."""

    TRAINING = enum.auto()
    HELD_OUT = enum.auto()
    CALIBRATION = enum.auto()

    @classmethod
    def of(cls, index: int) -> "Split":
        return {1: cls.HELD_OUT, 2: cls.CALIBRATION}.get(index % 8, cls.TRAINING)


class Answers(NamedTuple):
    """A batch of answered prompts.

    Attributes:
        sequences: prompt and answer, then -1.
        starts, lengths: where each answer starts, and how long it is.
        hidden: the target's state from which each token of the answer was drawn.
        indices: each prompt's place in the input.
        greedy: which answers are greedy.
    """

    sequences: Int[Array, "batch width"]
    starts: Int[Array, "batch"]
    lengths: Int[Array, "batch"]
    hidden: Float[Array, "batch new hidden"]
    indices: Int[Array, "batch"]
    greedy: Bool[Array, "batch"]

    @property
    def mask(self) -> Bool[Array, "batch new"]:
        return jnp.arange(self.hidden.shape[1]) < self.lengths[:, None]

    def row(self, index: int) -> "Answers":
        return jax.tree.map(lambda array: array[index : index + 1], self)

    def logits(self, target: Model) -> Float[Array, "batch new vocab"]:
        return target.logits(self.hidden.astype(jnp.float32)).astype(jnp.float32)

    def prefixes(self) -> Prefix:
        """The text before each token of the answers."""
        return text_prefixes(self.sequences, self._positions, self.starts)

    def before_each_token(self, states: Float[Array, "batch width hidden"]) -> Float[Array, "batch new hidden"]:
        """From a model's states over `sequences`, those that predict the answers' tokens."""
        return jnp.take_along_axis(states, self._positions[..., None] - 1, axis=1, mode="clip")

    @property
    def _positions(self) -> Int[Array, "batch new"]:
        return self.starts[:, None] + jnp.arange(self.hidden.shape[1])


def join(rows: Sequence[Answers]) -> Answers:
    """One batch, at the least of a few widths that holds them all."""
    width = -(-max(int((row.starts + row.lengths).max()) for row in rows) // 128) * 128

    def fitted(row: Answers) -> Answers:
        missing = max(width - row.sequences.shape[1], 0)
        return row._replace(sequences=np.pad(row.sequences[:, :width], ((0, 0), (0, missing)), constant_values=-1))  # type: ignore[arg-type]

    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *map(fitted, rows))


def as_float16(states: Array) -> Array:
    limit = float(jnp.finfo(jnp.float16).max)
    return states.clip(-limit, limit).astype(jnp.float16)


@dataclasses.dataclass(frozen=True)
class AnswerFolder:
    """The batches in a folder, which are read one at a time."""

    path: Path
    batches: int

    def __len__(self) -> int:
        return self.batches

    def __getitem__(self, batch: int) -> Answers:
        try:
            with self.file(batch).open("rb") as file, np.load(file) as arrays:
                return Answers(*(arrays[name] for name in Answers._fields))
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError):
            raise ValueError(f"{self.file(batch)} is damaged; delete it, and it is made again") from None

    def places(self, *splits: Split) -> list[tuple[int, int]]:
        """The batch and row of each answer in these splits."""
        batches = (self[batch].indices for batch in range(self.batches))
        return [
            (batch, row)
            for batch, indices in enumerate(batches)
            for row, i in enumerate(indices)
            if Split.of(int(i)) in splits
        ]

    def row(self, batch: int, row: int) -> Answers:
        return self[batch].row(row)

    def file(self, batch: int) -> Path:
        return self.path / f"{batch:06}.npz"


def answer_prompts(
    pipeline: Pipeline,
    prompts: Sequence[Prompt],
    work: Path,
    *,
    sampling: Sampling,
    seed: int,
    progress: bool,
    max_new_tokens: int = 128,
    max_prompt_tokens: int = 512,
    batch_size: int | None = None,
    chat: bool = True,
) -> AnswerFolder:
    """The target's answers, in `work`. A very long prompt is left out, since it would widen its whole batch."""
    if np.any(sampling.for_batch(1).greedy):
        raise ValueError("temperature must be over 0: greedy decoding is always trained for as well")
    job = pipeline.prepare(prompts, chat=chat, max_new_tokens=max_new_tokens, plan=Plan())
    longest = min(whole_number(max_prompt_tokens, "max_prompt_tokens", least=1), pipeline.target.context_length - 1)
    kept = [tokens for tokens in job.tokens if len(tokens) <= longest]
    if len(kept) < len(Split):
        raise ValueError(f"training needs at least {len(Split)} prompts of up to {longest} tokens, got {len(kept)}")
    if len(kept) < len(job.tokens):
        warnings.warn(
            f"{len(job.tokens) - len(kept)} prompts are over {longest} tokens, and are left out", stacklevel=3
        )
    if batch_size is None:
        batch_size = 4 * hardware.default_batch() * placement_of(pipeline.target).data_ways
    return _collect(
        pipeline.target,
        kept,
        work / "answers",
        max_new_tokens=job.max_new_tokens,
        sampling=sampling,
        batch_size=whole_number(batch_size, "batch_size", least=1),
        seed=seed,
        progress=progress,
    )


def _collect(
    target: Model,
    prompts: Sequence[Sequence[int]],
    folder: Path,
    *,
    max_new_tokens: int,
    sampling: Sampling,
    batch_size: int,
    seed: int,
    progress: bool,
) -> AnswerFolder:
    """Answer the prompts, every other one greedily, leaving out the batches that `folder` already has."""
    settings = {
        "target": fingerprint(target),
        "prompts": hashlib.sha256(json.dumps(prompts).encode()).hexdigest(),
        "max_new_tokens": max_new_tokens,
        "sampling": sampling.numbers(),
        "batch_size": batch_size,
        "seed": seed,
    }
    _claim(folder / "answers.json", {"version": VERSION, **settings})
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))  # so that a batch has little padding
    batch_size = min(batch_size, len(order))
    answers = AnswerFolder(folder, -(-len(order) // batch_size))
    decoder = make_decoder(target, None, max_new_tokens=max_new_tokens, tree="1")
    decoder = dataclasses.replace(decoder, drafter=_Recorder(target.vocab_size, max_new_tokens, hidden_width(target)))
    missing = [batch for batch in range(len(answers)) if not answers.file(batch).exists()]
    done = len(answers) - len(missing)
    for batch in tqdm(missing, "answering", total=len(answers), initial=done, unit="batch", disable=not progress):
        indices = order[batch * batch_size :][:batch_size]
        tokens, lengths = pad_prompts([prompts[index] for index in indices], batch_size, target.context_length)
        greedy = (batch * batch_size + np.arange(batch_size)) % 2 == 1
        rows = make_rows(
            decoder,
            tokens,
            lengths=lengths,
            key=prompt_keys(seed, indices, batch_size),
            sampling=dataclasses.replace(sampling, temperature=np.where(greedy, 0, sampling.temperature)),
            budgets=np.where(np.arange(batch_size) < len(indices), max_new_tokens, 0),
        )
        result, hidden = to_host(_answer(decoder, rows))
        made = Answers(result.sequences, lengths, result.lengths, hidden, np.array(indices), greedy)  # type: ignore[arg-type]
        on_first_process(_write, answers.file(batch), made, len(indices))
    return answers


def _claim(path: Path, settings: Mapping[str, Any]) -> None:
    """Record a run's settings, or check that the run which is being resumed had the same."""
    settings = json.loads(json.dumps(settings))
    earlier = read_json(path) if path.exists() else settings
    if changed := [name for name in settings if earlier.get(name) != settings[name]]:
        raise ValueError(
            f"{path.parent} holds a run with another {', '.join(changed)}; use the same settings, or a new folder"
        )
    on_first_process(write_json, path, settings)


def fingerprint(model: Model) -> dict[str, Any]:
    """Enough to notice that a run is being resumed with another model."""
    name = getattr(getattr(model, "source", None), "name", type(model).__name__)
    return {"name": name, "parameters": sum(int(np.size(leaf)) for leaf in jax.tree.leaves(model))}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Recorder(NoDrafter):
    """Drafts nothing, and keeps the hidden state that it is shown each round."""

    rounds: int
    width: int

    def init(self, tokens: Array, lengths: Array, capacity: int) -> Any:  # type: ignore[override]
        return jnp.zeros((len(tokens), self.rounds, self.width), jnp.float16)

    def commit(self, kept: Array, work: None, context: Context, path: Array, emitted: Array, hidden: Array) -> Any:  # type: ignore[override]
        latest = as_float16(jnp.where(emitted[:, None] > 0, hidden[:, 0], 0))
        return kept.at[jnp.arange(len(kept)), context.rounds].set(latest, mode="drop")


@jax.jit
def _answer(decoder: Decoder, rows: Rows) -> tuple[Result, Float[Array, "batch new hidden"]]:
    def run(decoder: Decoder, rows: Rows) -> tuple[Result, Array]:
        end = decoder.finish(decoder.start(rows))
        return decoder.result(end, len(rows.prompts)), end.draft

    return placement_of(decoder.target).run(run, decoder, rows, batch=len(rows.prompts))


def _write(path: Path, answers: Answers, rows: int) -> None:
    with replacing(path) as file:
        np.savez(file, **{name: array[:rows] for name, array in answers._asdict().items()})
