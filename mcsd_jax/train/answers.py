"""The target's answers, kept on disk batch by batch.

Each answer is stored with the target's last hidden states. They are far smaller than its distributions, which
the output layer alone recovers, so training never runs the target's body again.
"""

import dataclasses
import hashlib
import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from tqdm.auto import tqdm

from mcsd_jax.checkpoints.files import read_json
from mcsd_jax.decode.arguments import make_decoder, make_rows
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.result import Result
from mcsd_jax.decode.state import Rows
from mcsd_jax.draft.base import Context
from mcsd_jax.draft.plain import NoDrafter
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.models.scoring import hidden_width
from mcsd_jax.pipeline.batches import pad_prompts, prompt_keys
from mcsd_jax.sampling import Sampling
from mcsd_jax.sharding import on_first_process, to_host
from mcsd_jax.textfiles import replacing, write_json

VERSION = 1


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


@dataclasses.dataclass(frozen=True)
class AnswerFolder:
    """The batches in a folder, which are read one at a time."""

    path: Path
    batches: int

    def __len__(self) -> int:
        return self.batches

    def __getitem__(self, batch: int) -> Answers:
        if batch >= self.batches:
            raise IndexError(batch)
        try:
            with self.file(batch).open("rb") as file, np.load(file) as arrays:
                return Answers(*(arrays[name] for name in Answers._fields))
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError):
            raise ValueError(f"{self.file(batch)} is damaged; delete it, and it is made again") from None

    def file(self, batch: int) -> Path:
        return self.path / f"{batch:06}.npz"


def collect_answers(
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
    claim(folder / "answers.json", {"version": VERSION, **settings})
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
        greedy = np.arange(batch_size) % 2 == 1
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


def claim(path: Path, settings: Mapping[str, Any]) -> None:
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
        limit = jnp.finfo(jnp.float16).max
        latest = jnp.where(emitted[:, None] > 0, hidden[:, 0].clip(-limit, limit), 0).astype(jnp.float16)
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
