"""Prompts that are ready to decode, and the ways to run them."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mcsd_jax.core.processors import map_rows
from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.decode.arguments import make_rows
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.plan import Plan
from mcsd_jax.decode.result import RUNNING, FinishReason, Origin, Result
from mcsd_jax.decode.state import Rows
from mcsd_jax.engine.batches import bucket, pad_prompts, prompt_keys
from mcsd_jax.engine.prefix_cache import PrefixCache
from mcsd_jax.engine.scheduler import Scheduler, Update
from mcsd_jax.pipeline.answer import Answer
from mcsd_jax.planning.drafter_warnings import DrafterWarnings
from mcsd_jax.system.timing import Stopwatch
from mcsd_jax.text.transcript import Spelling, Transcript


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """Prompts with every setting checked and resolved. A prompt appears once for each of its samples.

    Attributes:
        sampling, draft_sampling: with a value per prompt.
        seeds, key_numbers: each prompt's key is its seed's, folded with its number.
        unusual: further settings for reports, which name them only where they are not the default.
    """

    prompts: list[Prompt]
    tokens: list[list[int]]
    spelling: Spelling
    decoder: Decoder
    plan: Plan
    sampling: Sampling
    draft_sampling: Sampling
    max_new_tokens: int
    stop: tuple[str, ...]
    skip_special_tokens: bool
    unusual: Mapping[str, Any]
    samples: int
    seeds: list[int]
    key_numbers: list[int]
    batch_size: int
    drafter_warnings: DrafterWarnings
    prefixes: PrefixCache | None

    @property
    def seed(self) -> int:
        """The first prompt's, which is every prompt's unless each was given its own."""
        return self.seeds[0]

    def settings(self, index: int = 0) -> dict[str, Any]:
        """What was resolved for one prompt, for reports."""
        return {"max_new_tokens": self.max_new_tokens, **self.sampling.as_json(index), **self.unusual}

    def batches(self, start: int = 0) -> list[range]:
        """The indices of the prompts from `start` on, in as many at a time as there are slots."""
        firsts = range(start, len(self.prompts), self.batch_size)
        return [range(first, min(first + self.batch_size, len(self.prompts))) for first in firsts]

    def answers(self, start: int = 0) -> Iterator[Answer]:
        """The answers from prompt `start` on, in order, each as soon as it and all before it have ended."""
        return self._in_order(range(start, len(self.prompts)))

    def run(self, indices: Sequence[int]) -> list[Answer]:
        """Answer some of the prompts."""
        return list(self._in_order(indices))

    def run_by_rounds(self, indices: Sequence[int]) -> Iterator["Progress"]:
        """Each of these prompts as it stands after each of its rounds."""
        return self._progress(indices, by_rounds=True)

    def transcript(self, index: int) -> Transcript:
        """An empty one, for the answer to one of the prompts."""
        return Transcript(self.spelling, self.tokens[index], self.stop, skip_special=self.skip_special_tokens)

    def compile(self, indices: Sequence[int] | None = None) -> tuple[float, int]:
        """Compile the large programs that answer these prompts, by default all, or fetch them from the cache.

        Returns the seconds taken, and the most bytes that one of them needs on a device besides the weights.
        """
        watch, most = Stopwatch(), self._scheduler(indices or range(len(self.prompts)), False).working_bytes()
        return watch.seconds(), most

    def warm_up(self, indices: Sequence[int] | None = None, *, by_rounds: bool = False) -> None:
        """Run the programs that answer these prompts, by default all, for one token."""
        self._scheduler(indices or range(len(self.prompts)), by_rounds).warm_up()

    def rows(self, indices: Sequence[int], longest: int = 1) -> Rows:
        """Some of the prompts, padded to one of a few shapes, which a prompt of `longest` would fit."""
        count = min(bucket(len(indices)), self.batch_size)
        tokens, lengths = pad_prompts(
            [self.tokens[index] for index in indices], count, self.decoder.target.context_length, longest
        )
        chosen = np.resize(np.array(indices), count)
        sampling, draft_sampling = map_rows(lambda values: values[chosen], (self.sampling, self.draft_sampling))
        return make_rows(
            self.decoder,
            tokens,
            lengths=lengths,
            key=prompt_keys([self.seeds[index] for index in chosen], [self.key_numbers[index] for index in chosen]),
            sampling=sampling,
            draft_sampling=draft_sampling,
            stop_threshold=self.plan.stop_threshold,
            budgets=np.where(np.arange(count) < len(indices), self.max_new_tokens, 0),
        )

    def _scheduler(self, indices: Sequence[int], by_rounds: bool) -> Scheduler:
        longest = max(len(self.tokens[index]) for index in indices)
        return Scheduler(
            decoder=self.decoder,
            requests=indices,
            prompts=self.tokens,
            row_of=functools.lru_cache(1)(lambda index: self.rows([index], longest)),
            slots=min(bucket(len(indices)), self.batch_size),
            prefixes=self.prefixes,
            by_rounds=by_rounds or bool(self.stop),
        )

    def _progress(self, indices: Sequence[int], *, by_rounds: bool) -> Iterator["Progress"]:
        running: dict[int, Progress] = {}
        for update in self._scheduler(indices, by_rounds).updates(lambda index: index not in running):
            progress = running.pop(update.request, None) or Progress(self, update.request)
            progress.add(update)
            if not progress.has_ended:
                running[update.request] = progress
            yield progress

    def _in_order(self, indices: Sequence[int]) -> Iterator[Answer]:
        ended: dict[int, Answer] = {}
        progress = self._progress(indices, by_rounds=False)
        for index in indices:
            while index not in ended:
                if (latest := next(progress)).has_ended:
                    ended[latest.index] = latest.answer()
            yield ended.pop(index)
        if indices:
            next(progress, None)  # so that a row which a stop string ended is kept as a prefix too


class Progress:
    """One prompt of a job, with its tokens and its text so far."""

    def __init__(self, job: Job, index: int) -> None:
        self.job, self.index, self.transcript = job, index, job.transcript(index)
        self.origins: list[Origin] = []
        self._updates: list[Update] = []
        self._is_counted = False

    @property
    def has_ended(self) -> bool:
        return self.transcript.stopped or bool(self._updates[-1].news.finish_reason != RUNNING)

    def add(self, update: Update) -> None:
        self._updates.append(update)
        self.origins += map(Origin, update.news.origins)
        tokens, reason = update.news.tokens.tolist(), int(update.news.finish_reason)
        for count, token in enumerate(tokens, 1):
            self.transcript.add(token, is_end=count == len(tokens) and reason == FinishReason.EOS)
        if reason != RUNNING:
            self.transcript.close()

    def answer(self) -> Answer:
        """It ends at the token that completes a stop string. One that has not ended yet has the reason `STOP`."""
        transcript, kept = self.transcript, self.transcript.tokens
        result: Result = jax.tree.map(
            lambda *parts: np.concatenate(parts)[:kept] if parts[0].ndim else int(parts[-1]),
            *(update.news for update in self._updates),
        )
        stats, code = result.stats, int(result.finish_reason)
        if transcript.stopped:  # every round but the last also emitted one token of the target's own
            accepted, surplus = min(stats.accepted, kept - stats.rounds + 1), stats.surplus + result.lengths - kept
            stats = dataclasses.replace(stats, accepted=accepted, surplus=surplus)
        if self.has_ended and not self._is_counted:
            self._is_counted = True
            self.job.drafter_warnings.after_answering([stats])
        return Answer(
            prompt=self.job.prompts[self.index],
            text=transcript.text,
            tokens=result.tokens.tolist(),
            logprobs=result.logprobs.tolist(),
            top_logprobs=result.top_logprobs and _as_dicts(*(array.tolist() for array in result.top_logprobs)),
            origins=self.origins[:kept],
            finish_reason=FinishReason.STOP if transcript.stopped or code == RUNNING else FinishReason(code),
            stats=stats,
            plan=self.job.plan,
            seed=self.job.seeds[self.index],
            cached_tokens=self._updates[0].cached,
        )


def _as_dicts(ids: list[list[int]], logprobs: list[list[float]]) -> list[dict[int, float]]:
    """Without the tokens that cannot come at all."""
    places = (zip(*place, strict=True) for place in zip(ids, logprobs, strict=True))
    return [{token: logprob for token, logprob in place if logprob > -np.inf} for place in places]
