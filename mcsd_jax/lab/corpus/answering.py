"""Letting the target answer prompts, and recording its hidden states."""

import contextlib
import dataclasses
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from tqdm.auto import tqdm

from mcsd_jax.core.arrays import whole_number
from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.decode.arguments import make_decoder, make_rows
from mcsd_jax.decode.decoder import Decoder, Examined
from mcsd_jax.decode.plan import Plan
from mcsd_jax.decode.result import Result
from mcsd_jax.decode.state import Rows, State
from mcsd_jax.engine import memory
from mcsd_jax.engine.batches import bucket, cache_slots, pad_prompts, prompt_keys
from mcsd_jax.lab.corpus.stored import AnswerFolder, Answers, Split, as_float16
from mcsd_jax.lab.corpus.texts import Recorder, Text, TextFolder
from mcsd_jax.loading.files import is_remote, read_json
from mcsd_jax.loading.identity import digest, require_same_run, weights_digest
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.models.scoring import hidden_width
from mcsd_jax.pipeline.job import Job
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.system.files import replacing, write_json
from mcsd_jax.system.hosts import on_first_process, to_host
from mcsd_jax.system.locks import locked_folder

VERSION = 1


def work_folder(out: str | os.PathLike[str], given: str | os.PathLike[str] | None) -> Path:
    """Where a run keeps its data and state: by default beside its output, so that the output stays small."""
    if is_remote(out if given is None else given):
        raise InputError("the work folder cannot be in a bucket; name one on this machine with work= or --work")
    out = Path(out).expanduser().resolve()
    return out.with_name(f"{out.name}-work") if given is None else Path(given).expanduser()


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
    texts: TextFolder | None = None,
    **encoding: Any,
) -> AnswerFolder:
    """The target's answers, in `work`. A very long prompt is left out, since it would widen its whole batch."""
    if np.any(sampling.for_batch(1).greedy):
        raise InputError("temperature must be over 0: greedy decoding is always trained for as well")
    check_encoding(encoding)
    job = pipeline.prepare(prompts, max_new_tokens=max_new_tokens, plan=Plan(), temperature=1, **encoding)
    kept = [job.tokens[index] for index in short_enough(job.tokens, max_prompt_tokens, pipeline.target)]
    with locked_folder(work):
        return collect(
            pipeline.target,
            kept,
            work / "answers",
            max_new_tokens=job.max_new_tokens,
            sampling=sampling,
            eos_ids=pipeline.eos_ids,
            half_greedy=True,
            batch_size=batch_size,
            texts=texts,
            seed=seed,
            progress=progress,
        )


def identity_of_answers(work: Path) -> str | None:
    """What all that is made from the answers in `work` is keyed on. Answers from releases 0.1 have none."""
    record = work / "answers" / "answers.json"
    return read_json(record).get("identity") if record.exists() else None


def check_encoding(encoding: Mapping[str, Any]) -> None:
    if unknown := encoding.keys() - {"chat", "tools", "chat_template_kwargs", "continue_final_message"}:
        raise InputTypeError(f"training has no setting {min(unknown)!r}")


def short_enough(prompts: Sequence[Sequence[int]], max_prompt_tokens: int, target: Model) -> list[int]:
    """The indices of the prompts to train on."""
    longest = min(whole_number(max_prompt_tokens, "max_prompt_tokens", least=1), target.context_length - 1)
    kept = [index for index, tokens in enumerate(prompts) if len(tokens) <= longest]
    if len(kept) < len(Split):
        raise InputError(f"training needs at least {len(Split)} prompts of up to {longest} tokens, got {len(kept)}")
    if len(kept) < len(prompts):
        warnings.warn(f"{len(prompts) - len(kept)} prompts are over {longest} tokens, and are left out", stacklevel=4)
    return kept


def collect(
    target: Model,
    prompts: Sequence[Sequence[int]],
    folder: Path,
    *,
    max_new_tokens: int,
    sampling: Sampling,
    seed: int,
    progress: bool,
    eos_ids: Sequence[int] | None = None,
    half_greedy: bool = False,
    batch_size: int | None = None,
    texts: TextFolder | None = None,
) -> AnswerFolder:
    """Answer the prompts, leaving out the batches that `folder` already has. New answers also go to `texts`."""
    record = folder / "answers.json"
    earlier = read_json(record) if record.exists() else None
    if batch_size is None and earlier:  # the free memory may have changed since
        batch_size = earlier.get("batch_size")
    slots = cache_slots(prompts, max_new_tokens, target.context_length)
    # Plain decoding feeds one token a row, so it gains from more rows than a tree does.
    batch_size = memory.batch_size_for(target, None, batch_size, rows=len(prompts), slots=slots, scale=4)
    bias = sampling.for_batch(1).as_json(0).get("logit_bias")
    settings = {
        "version": VERSION,
        "target_weights_sha256": weights_digest(target),
        "prompts_sha256": digest(prompts),
        "max_new_tokens": max_new_tokens,
        "sampling": sampling.numbers() | ({"logit_bias": bias} if bias else {}),
        "batch_size": batch_size,
        "seed": seed,
    }
    if earlier is None or "identity" in earlier:
        settings["identity"] = digest(settings) if earlier is None else earlier["identity"]
    if earlier is not None:
        require_same_run(earlier, settings, place=folder, remedy="use the same settings, or a new folder")
    on_first_process(write_json, record, settings)
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))  # so that a batch has little padding
    batch_size = min(batch_size, len(order))
    answers = AnswerFolder(folder, -(-len(order) // batch_size))
    decoder = make_decoder(target, None, Plan(), max_new_tokens=max_new_tokens, eos_ids=eos_ids)
    if texts is not None:
        decoder = dataclasses.replace(decoder, drafter=Recorder(texts.layers, hidden_width(target)))
    missing = [batch for batch in range(len(answers)) if not answers.file(batch).exists()]
    done = len(answers) - len(missing)
    for batch in tqdm(missing, "answering", total=len(answers), initial=done, unit="batch", disable=not progress):
        indices = order[batch * batch_size :][:batch_size]
        count = min(bucket(len(indices)), batch_size)
        tokens, lengths = pad_prompts([prompts[index] for index in indices], count, target.context_length)
        greedy = half_greedy & ((batch * batch_size + np.arange(count)) % 2 == 1)
        rows = make_rows(
            decoder,
            tokens,
            lengths=lengths,
            key=prompt_keys([seed] * count, np.resize(indices, count).tolist()),
            sampling=dataclasses.replace(sampling, temperature=np.where(greedy, 0, sampling.temperature)),
            budgets=np.where(np.arange(count) < len(indices), max_new_tokens, 0),
        )
        result, hidden, states = to_host(_answer(decoder, rows))
        made = Answers(result.sequences, lengths, result.lengths, hidden, np.array(indices))  # type: ignore[arg-type]
        if texts is not None:
            on_first_process(_write_texts, texts, made, states)
        on_first_process(_write, answers.file(batch), made, len(indices))
    return answers


@jax.jit
def _answer(decoder: Decoder, rows: Rows) -> tuple[Result, Float[Array, "batch new hidden"], Any]:
    def run(decoder: Decoder, rows: Rows) -> tuple[Result, Array, Any]:
        def record(kept: Array, before: State, examined: Examined, after: State) -> Array:
            latest = jnp.where((after.lengths > before.lengths)[:, None], examined.scores.hidden[:, 0], 0)
            return kept.at[jnp.arange(batch), before.stats.rounds[:batch]].set(as_float16(latest[:batch]), mode="drop")

        batch = len(rows.prompts)
        end, hidden = decoder.run(rows, jnp.zeros((batch, decoder.max_new_tokens, width), jnp.float16), record)
        return decoder.result(end, batch), hidden, jax.tree.map(lambda states: states[:batch], end.draft)

    width = hidden_width(decoder.target)
    return placement_of(decoder.target).run(run, decoder, rows, batch=len(rows.prompts))


def _write(path: Path, answers: Answers, rows: int) -> None:
    with replacing(path) as file:
        np.savez(file, **{name: array[:rows] for name, array in answers._asdict().items()})


def _write_texts(texts: TextFolder, answers: Answers, states: np.ndarray) -> None:
    for row, index in enumerate(answers.indices):
        start, end = int(answers.starts[row]), int(answers.starts[row] + answers.lengths[row])
        texts.write(int(index), Text(np.asarray(answers.sequences[row, :end]), start, states[row, : end - 1]))


@contextlib.contextmanager
def answers_to(job: Job, work: Path | None, *, progress: bool) -> Iterator[AnswerFolder]:
    """The answers to all of a job's prompts, with its settings: kept in `work`, or only while they are in use."""
    if work is None and jax.process_count() > 1:
        raise InputError("the hosts need a folder that they share for the answers; name one with --out")
    name = f"answers-at-{job.settings()['temperature']:g}"
    name += f"-ending-{digest(job.unusual['eos_ids'])}" if "eos_ids" in job.unusual else ""
    with tempfile.TemporaryDirectory() as scratch, locked_folder(work):
        yield collect(
            job.decoder.target,
            job.tokens,
            (work or Path(scratch)) / name,
            eos_ids=job.decoder.eos_ids.tolist(),
            max_new_tokens=job.max_new_tokens,
            sampling=job.sampling.shared(),
            seed=job.seed,
            progress=progress,
        )
