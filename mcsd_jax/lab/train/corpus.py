"""The texts that a drafter learns from: the target's answers, or given ones."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.lab.corpus.answering import answer_prompts, check_encoding, identity_of_answers, short_enough
from mcsd_jax.lab.corpus.texts import Text, TextFolder, with_states
from mcsd_jax.lab.train.unrolled import Batch
from mcsd_jax.loading.identity import digest, weights_digest
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import agreed, on_first_process
from mcsd_jax.system.locks import locked_folder
from mcsd_jax.text.chat import Chat

_HELD_OUT_EVERY, _MOST_HELD_OUT = 32, 256


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Texts on disk, by their indices.

    Attributes:
        counts: how often each token stands in the answers that are trained on.
    """

    texts: TextFolder
    training: Sequence[int]
    held_out: Sequence[int]
    counts: np.ndarray
    longest_answer: int

    def batch(self, indices: Sequence[int]) -> Batch:
        return Batch.of([self.texts.read(index) for index in indices], self.longest_answer)


def gather(
    pipeline: Pipeline,
    prompts: Sequence[Prompt],
    answers: Sequence[str] | None,
    work: Path,
    *,
    layers: tuple[int, ...],
    keep_states: bool,
    seed: int,
    progress: bool,
    **answering: Any,
) -> Corpus:
    """Write the texts that `work` does not have yet. Without `answers`, the target gives them."""
    target, name = pipeline.target, "-".join(map(str, layers))
    if answers is None:
        # The texts lie inside their answers' folder, and go with it. Releases 0.1 put them beside it.
        is_beside = (work / "answers" / "answers.json").exists() and identity_of_answers(work) is None
        texts = TextFolder(work / f"answers-{name}" if is_beside else work / "answers" / f"texts-{name}", layers)
        recording = texts if keep_states else None
        stored = answer_prompts(
            pipeline, prompts, work, sampling=Sampling(), seed=seed, progress=progress, texts=recording, **answering
        )
        found: Any = (each for batch in range(len(stored)) for each in stored.texts(batch))
    else:
        given = list(_given(pipeline, prompts, answers, **answering))
        identity = digest([weights_digest(target), [digest([text.start, text.tokens.tolist()]) for text in given]])
        texts, found = TextFolder(work / f"given-{identity}-{name}", layers), enumerate(given)

    held = range(1, _HELD_OUT_EVERY * _MOST_HELD_OUT, _HELD_OUT_EVERY)
    indices, counts, longest = [], np.zeros(target.vocab_size, np.int64), 1
    with locked_folder(work):
        for index, text in tqdm(found, "reading", total=len(prompts), unit="text", disable=not progress):
            if not agreed(texts.file(index).exists()):
                on_first_process(texts.write, index, with_states(target, text, layers) if keep_states else text)
            indices.append(index)
            np.add.at(counts, text.tokens[text.start :], int(index not in held))
            longest = max(longest, len(text.tokens) - text.start)
    training, held_out = ([index for index in sorted(indices) if (index in held) == side] for side in (False, True))
    return Corpus(texts, training, held_out, counts, longest)


def _given(
    pipeline: Pipeline,
    prompts: Sequence[Prompt],
    answers: Sequence[str],
    *,
    max_new_tokens: int = 2048,
    max_prompt_tokens: int = 512,
    batch_size: int | None = None,
    **encoding: Any,
) -> Iterator[Text]:
    """Each prompt with its answer and an end token, cut to `max_new_tokens`. They are read one at a time."""
    check_encoding(encoding)
    if isinstance(answers, str) or len(answers) != len(prompts):
        raise InputError(f"answers must be a list with one for each of the {len(prompts)} prompts")
    if (
        bad := next((n for n, each in enumerate(answers, 1) if not isinstance(each, str) or not each), None)
    ) is not None:
        raise InputError(f"answer {bad} must be text that is not empty, got {answers[bad - 1]!r:.80}")
    encoded = [pipeline.encode(prompt, name=f"prompt {number}", **encoding) for number, prompt in enumerate(prompts, 1)]
    end = (*pipeline.eos_ids, *Chat(pipeline.tokenizer).end_tokens())[-1:]
    for index in short_enough(encoded, max_prompt_tokens, pipeline.target):
        answer = [*pipeline.tokenizer.encode(answers[index], add_special_tokens=False), *end][:max_new_tokens]
        yield Text(np.array(encoded[index] + answer, np.int32)[: pipeline.target.context_length], len(encoded[index]))
