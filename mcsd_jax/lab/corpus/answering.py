"""Filling a corpus, with the target's own answers or with given ones."""

import contextlib
import dataclasses
import functools
import itertools
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from mcsd_jax.core.arrays import whole_number
from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.decode.plan import Plan
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.lab.corpus.identity import processor_identity
from mcsd_jax.lab.corpus.states import Text
from mcsd_jax.lab.corpus.stored import Corpus, Split
from mcsd_jax.loading.files import is_remote
from mcsd_jax.loading.identity import digest, weights_digest
from mcsd_jax.models.protocol import placement_of, platform_of
from mcsd_jax.pipeline.job import Job
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.system.locks import locked_folder
from mcsd_jax.text.chat import as_prompts
from mcsd_jax.verify import INVARIANT_RULE

ANSWERS = "answers"


def work_folder(out: str | os.PathLike[str], given: str | os.PathLike[str] | None) -> Path:
    """Returns where a run keeps its data and state: by default beside its output, so that the output stays small."""
    if is_remote(out if given is None else given):
        raise InputError(
            "the work folder cannot be in a bucket; name one on this machine with work= or --work"
        )
    out = Path(out).expanduser().resolve()
    return out.with_name(f"{out.name}-work") if given is None else Path(given).expanduser()


@contextlib.contextmanager
def training_corpus(
    pipeline: Pipeline,
    prompts: Sequence[Prompt],
    work: Path,
    *,
    seed: int,
    progress: bool,
    output_lock: contextlib.AbstractContextManager[None] | None = None,
    sampling: Sampling | None = None,
    answers: Sequence[str] | None = None,
    layers: tuple[int, ...] | None = None,
    max_new_tokens: int | None = None,
    max_prompt_tokens: int = 512,
    batch_size: int | None = None,
    **encoding: Any,
) -> Iterator[Corpus]:
    """Locks the `work` folder, and yields the corpus to train on.

    If no `answers` are given, the target writes them: half greedily, and half with `sampling`.

    Args:
        output_lock: the lock of the training's output. It is taken before the answering starts, so that a second
            run with the same output fails at once.
    """
    sampling = sampling or Sampling()
    if np.any(sampling.for_batch(1).greedy):
        raise InputError(
            "temperature must be over 0: greedy decoding is always trained for as well"
        )
    unknown = encoding.keys() - {"chat", "tools", "chat_template_kwargs", "continue_final_message"}
    if unknown:
        raise InputTypeError(f"training has no setting {min(unknown)!r}")
    whole_number(seed, "seed", least=0)
    default_limit = 128 if answers is None else 2048
    limit = default_limit if max_new_tokens is None else max_new_tokens
    limit = min(whole_number(limit, "max_new_tokens", least=1), pipeline.target.context_length)
    numbered = enumerate(as_prompts(prompts)[0], 1)
    encoded = [
        pipeline.encode(prompt, name=f"prompt {number}", **encoding) for number, prompt in numbered
    ]
    kept = _short_enough(encoded, max_prompt_tokens, pipeline.target.context_length)
    given = None if answers is None else _given_texts(pipeline, encoded, answers, kept, limit)
    with locked_folder(work), output_lock or contextlib.nullcontext():
        if given is not None:
            yield _store(pipeline, given, work, layers)
            return
        request = _AnswerSpec(
            [encoded[index] for index in kept],
            sampling,
            limit,
            pipeline.eos_ids,
            seed,
            half_greedy=True,
        )
        yield _answer(pipeline, request, work / ANSWERS, layers, batch_size, progress)


@contextlib.contextmanager
def answers_to(
    pipeline: Pipeline, job: Job, work: Path | None, *, progress: bool
) -> Iterator[Corpus]:
    """Yields a corpus of the target's answers to a job's prompts, sampled with the job's settings.

    It is stored in `work`, or else in a temporary folder that is deleted afterwards.
    """
    if work is None and jax.process_count() > 1:
        raise InputError(
            "the hosts need a folder that they share for the answers; name one with --out"
        )
    settings = job.settings()
    name = f"answers-at-{settings['temperature']:g}"
    if "eos_ids" in settings:
        name += f"-ending-{digest(settings['eos_ids'])}"
    shared = job.shared_settings()
    bias = {int(id): float(add) for id, add in settings.get("logit_bias", {}).items()}
    sampling = dataclasses.replace(shared.sampling.as_scalars(), logit_bias=bias or None)
    prompts = [job.task(index).tokens for index in range(len(job))]
    request = _AnswerSpec(
        prompts, sampling, shared.max_new_tokens, shared.eos_ids, job.seed, verifier=INVARIANT_RULE
    )
    layers = pipeline.draft.layers if isinstance(pipeline.draft, TreeDrafter) else None
    with tempfile.TemporaryDirectory() as scratch, locked_folder(work):
        yield _answer(pipeline, request, (work or Path(scratch)) / name, layers, None, progress)


@dataclasses.dataclass(frozen=True)
class _AnswerSpec:
    """The prompts and settings that, together with the target, determine a corpus's answers.

    With `half_greedy`, every second prompt in order of length is answered greedily.
    """

    prompts: Sequence[Sequence[int]]
    sampling: Sampling
    max_new_tokens: int
    eos_ids: Sequence[int]
    seed: int
    half_greedy: bool = False
    verifier: str | None = None


def _answer(
    pipeline: Pipeline,
    request: _AnswerSpec,
    folder: Path,
    layers: tuple[int, ...] | None,
    batch_size: int | None,
    progress: bool,
) -> Corpus:
    """Opens the corpus in `folder`, and lets the target answer the prompts that it has no text for yet."""
    target = pipeline.target
    prompts = request.prompts
    sampling = request.sampling
    bias = sampling.for_batch(1).as_json(0).get("logit_bias")
    settings = {
        "target_weights_sha256": weights_digest(target),
        "prompts_sha256": digest(prompts),
        "max_new_tokens": request.max_new_tokens,
        "sampling": jax.tree.map(lambda number: np.asarray(number).item(), sampling.numbers())
        | ({"logit_bias": bias} if bias else {}),
        "seed": request.seed,
        "end_tokens": sorted(request.eos_ids),
        "processor_sha256": processor_identity(sampling, target.vocab_size),
    }
    corpus = Corpus.open(folder, target, settings, len(prompts), layers, verifier=request.verifier)
    missing = corpus.missing()
    if not missing:
        return corpus
    # An answer's random key and temperature depend only on the list of prompts, not on which answers are missing.
    # So the answer is the same in any batch and after any restart.
    ranks = np.argsort(np.argsort([len(prompt) for prompt in prompts], kind="stable"))
    temperatures = np.where(request.half_greedy & (ranks % 2 == 1), 0, sampling.temperature)
    prepare = functools.partial(
        pipeline.prepare,
        prompts,
        seed=request.seed,
        max_new_tokens=request.max_new_tokens,
        eos_ids=request.eos_ids,
        stop=(),
        plan=Plan(verifier=corpus.verifier),
        prefix_cache=False,
        **vars(sampling) | {"temperature": temperatures.tolist()},
    )
    # Plain decoding feeds the target only one token per row, so its best batch is larger than the default, which
    # suits trees.
    wide = 4 * platform_of(target).default_batch * placement_of(target).data_ways
    try:
        job = prepare(batch_size=wide if batch_size is None else batch_size)
    # The larger batch may not fit in memory, so we retry with the usual size. An error with another cause is then
    # raised again.
    except InputError:
        job = prepare(batch_size=batch_size)
    # An interrupted run lacks only its last answers, which `job.answers` streams from the index `tail`. Earlier
    # gaps, such as deleted files, are filled a batch at a time.
    tail = max(set(range(len(prompts))) - set(missing), default=-1) + 1
    gaps = [index for index in missing if index < tail]
    size = job.batch_size
    filled = (
        answer
        for first in range(0, len(gaps), size)
        for answer in job.run(gaps[first : first + size])
    )
    bar = tqdm(
        missing,
        "answering",
        total=len(prompts),
        initial=len(prompts) - len(missing),
        disable=not progress,
    )
    for index, answer in zip(bar, itertools.chain(filled, job.answers(tail)), strict=True):
        corpus.add(
            index, Text(np.array([*prompts[index], *answer.tokens], np.int32), len(prompts[index]))
        )
    return corpus


def _short_enough(
    prompts: Sequence[Sequence[int]], max_prompt_tokens: int, context_length: int
) -> list[int]:
    """Returns the indices of the prompts that are short enough to train on, and warns about the rest.

    A training step's memory grows with the square of its longest text.
    """
    longest = min(whole_number(max_prompt_tokens, "max_prompt_tokens", least=1), context_length - 1)
    kept = [index for index, tokens in enumerate(prompts) if len(tokens) <= longest]
    if len(kept) < len(Split):
        raise InputError(
            f"training needs at least {len(Split)} prompts of up to {longest} tokens, got {len(kept)}"
        )
    if left_out := len(prompts) - len(kept):
        message = (
            f"{left_out} of {len(prompts)} prompts are over {longest} tokens (max_prompt_tokens)"
        )
        warnings.warn(f"{message}, and are left out", stacklevel=6)
    return kept


def _given_texts(
    pipeline: Pipeline,
    prompts: Sequence[list[int]],
    answers: Sequence[str],
    kept: Sequence[int],
    limit: int,
) -> list[Text]:
    """Joins each kept prompt to its answer and an end token, and cuts the answer to `limit` tokens."""
    if isinstance(answers, str) or len(answers) != len(prompts):
        raise InputError(f"answers must be a list with one for each of the {len(prompts)} prompts")
    for number, answer in enumerate(answers, 1):
        if not isinstance(answer, str) or not answer:
            raise InputError(f"answer {number} must be text that is not empty, got {answer!r:.80}")
    # A model may have several end tokens. We prefer the one with which the chat template closes a turn, and next
    # the tokenizer's own. The candidates are listed worst first, and the last is taken.
    chat = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    closing = pipeline.encode(chat) if pipeline.tokenizer.chat_template else []
    eos_ids = pipeline.eos_ids
    end = [
        token for token in (*eos_ids, pipeline.tokenizer.eos_token_id, *closing) if token in eos_ids
    ][-1:]

    def text(prompt: list[int], answer: str) -> Text:
        tokens = (
            prompt + [*pipeline.tokenizer.encode(answer, add_special_tokens=False), *end][:limit]
        )
        return Text(np.array(tokens[: pipeline.target.context_length], np.int32), len(prompt))

    return [text(prompts[index], answers[index]) for index in kept]


def _store(
    pipeline: Pipeline, texts: Sequence[Text], work: Path, layers: tuple[int, ...] | None
) -> Corpus:
    """Stores texts that the user gave as a corpus.

    Its folder is named after a digest of the texts and the target, so that other texts get another folder.
    """
    name = digest(
        [
            weights_digest(pipeline.target),
            [digest([text.start, text.tokens.tolist()]) for text in texts],
        ]
    )
    settings = {
        "texts_sha256": name,
        "max_new_tokens": max(len(text.tokens) - text.start for text in texts),
    }
    corpus = Corpus.open(work / f"given-{name}", pipeline.target, settings, len(texts), layers)
    for index in corpus.missing():
        corpus.add(index, texts[index])
    return corpus
