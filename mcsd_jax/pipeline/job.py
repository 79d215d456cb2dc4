"""Prompts that are ready to decode, and the ways to run them."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from mcsd_jax.core.processors import map_rows
from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.core.sharding import to_host
from mcsd_jax.core.timing import Stopwatch
from mcsd_jax.decode.arguments import make_rows
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.generate import decode
from mcsd_jax.decode.plan import Plan
from mcsd_jax.decode.result import RUNNING, FinishReason, Origin, Result
from mcsd_jax.decode.state import Rows
from mcsd_jax.decode.stream import compile_rounds, decode_by_rounds
from mcsd_jax.engine.batches import bucket, pad_prompts, prompt_keys
from mcsd_jax.models.protocol import platform_of
from mcsd_jax.pipeline.answer import Answer
from mcsd_jax.planning.doubts import Doubts
from mcsd_jax.text.transcript import Spelling, Transcript

Item = TypeVar("Item")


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
    doubts: Doubts

    @property
    def seed(self) -> int:
        """The first prompt's, which is every prompt's unless each was given its own."""
        return self.seeds[0]

    def settings(self, index: int = 0) -> dict[str, Any]:
        """What was resolved for one prompt, for reports."""
        return {"max_new_tokens": self.max_new_tokens, **self.sampling.as_json(index), **self.unusual}

    def batches(self, start: int = 0) -> list[range]:
        """The indices of the prompts in each batch, from prompt `start` on."""
        firsts = range(start, len(self.prompts), self.batch_size)
        return [range(first, min(first + self.batch_size, len(self.prompts))) for first in firsts]

    def answers(self, start: int = 0) -> Iterator[Answer]:
        """The answers from prompt `start` on, in order, a batch at a time."""
        for indices in self.batches(start):
            yield from self.run(indices)

    def run(self, indices: Sequence[int]) -> list[Answer]:
        """Answer one batch: in one compiled call, unless the host has to read each round's text or grow the caches."""
        if self.stop:
            return _last(self.run_by_rounds(indices)).answers()
        rows = self.rows(indices)
        result = _last(decode_by_rounds(self.decoder, rows)) if self._by_rounds else to_host(decode(self.decoder, rows))
        progress = Progress(self, indices, result, [self.transcript(index) for index in indices])
        progress.read()
        return progress.answers()

    def run_by_rounds(self, indices: Sequence[int]) -> Iterator["Progress"]:
        """One batch as it stands after each round."""
        rows, transcripts = self.rows(indices), [self.transcript(index) for index in indices]
        stopped = np.zeros(len(rows.prompts), bool)
        for result in decode_by_rounds(self.decoder, rows, stopped):
            (progress := Progress(self, indices, result, transcripts)).read()
            stopped[: len(indices)] = [transcript.stopped for transcript in transcripts]
            yield progress

    def transcript(self, index: int) -> Transcript:
        """An empty one, for the answer to one of the prompts."""
        return Transcript(self.spelling, self.tokens[index], self.stop, skip_special=self.skip_special_tokens)

    def compile(self) -> tuple[float, int]:
        """Compile what `run` begins with for each shape of batch, or fetch it from the cache.

        Returns the seconds taken, and the most bytes that one of those calls needs on a device besides the weights.
        """
        watch, programs = Stopwatch(), []
        for rows in self._each_shape():
            programs += (
                compile_rounds(self.decoder, rows) if self._by_rounds else [decode.lower(self.decoder, rows).compile()]
            )
        needs: list[Any] = [program.memory_analysis() for program in programs]
        # Between rounds, the caches are an output.
        most = max(need.temp_size_in_bytes + need.output_size_in_bytes if need else 0 for need in needs)
        return watch.seconds(), most

    def warm_up(self, *, by_rounds: bool = False) -> None:
        """Run each program that the job needs for one token, since kernels set themselves up on first use."""
        for rows in self._each_shape():
            brief = dataclasses.replace(rows, lengths=rows.lengths.clip(max=3), budgets=rows.budgets.clip(max=1))
            if by_rounds or self._by_rounds:
                next(decode_by_rounds(self.decoder, brief))
            else:
                jax.block_until_ready(decode(self.decoder, brief))

    def rows(self, indices: Sequence[int]) -> Rows:
        """Some of the prompts, padded to one of a few shapes."""
        count = min(bucket(len(indices)), self.batch_size)
        tokens, lengths = pad_prompts(
            [self.tokens[index] for index in indices], count, self.decoder.target.context_length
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

    @property
    def _by_rounds(self) -> bool:
        platform = platform_of(self.decoder.target)
        return bool(self.stop) or (platform.starts_small and len(platform.cache_rooms(self.decoder.max_new_tokens)) > 1)

    def _each_shape(self) -> list[Rows]:
        return list({(rows := self.rows(indices)).prompts.shape: rows for indices in self.batches()}.values())


class Progress(NamedTuple):
    """A batch of a job's prompts, with their tokens and their text so far."""

    job: Job
    indices: Sequence[int]
    result: Result
    transcripts: list[Transcript]

    def read(self) -> None:
        """Bring the transcripts up to the result."""
        for row, transcript in enumerate(self.transcripts):
            length, reason = int(self.result.lengths[row]), self.result.finish_reason[row]
            for count, token in enumerate(self.result.tokens[row, transcript.tokens : length], transcript.tokens + 1):
                transcript.add(int(token), is_end=count == length and bool(reason == FinishReason.EOS))
            if reason != RUNNING:
                transcript.close()

    def answers(self) -> list[Answer]:
        """One that has not ended yet has the reason `STOP`."""
        answers = [self._answer(row, index) for row, index in enumerate(self.indices)]
        self.job.doubts.after_answering([answer.stats for answer in answers])
        return answers

    def _answer(self, row: int, index: int) -> Answer:
        """It ends at the token that completes a stop string, wherever its round happened to end."""
        result, transcript = jax.tree.map(lambda array: array[row], self.result), self.transcripts[row]
        kept, stats, code = transcript.tokens, jax.tree.map(int, result.stats), int(result.finish_reason)
        if transcript.stopped:  # every round but the last also emitted one token of the target's own
            accepted, surplus = min(stats.accepted, kept - stats.rounds + 1), stats.surplus + int(result.lengths) - kept
            stats = dataclasses.replace(stats, accepted=accepted, surplus=surplus)
        return Answer(
            prompt=self.job.prompts[index],
            text=transcript.text,
            tokens=result.tokens[:kept].tolist(),
            logprobs=result.logprobs[:kept].tolist(),
            top_logprobs=result.top_logprobs and _as_dicts(*(array[:kept].tolist() for array in result.top_logprobs)),
            origins=list(map(Origin, result.origins[:kept])),
            finish_reason=FinishReason.STOP if transcript.stopped or code == RUNNING else FinishReason(code),
            stats=stats,
            plan=self.job.plan,
            seed=self.job.seeds[index],
        )


def _as_dicts(ids: list[list[int]], logprobs: list[list[float]]) -> list[dict[int, float]]:
    """Without the tokens that cannot come at all."""
    places = (zip(*place, strict=True) for place in zip(ids, logprobs, strict=True))
    return [{token: logprob for token, logprob in place if logprob > -np.inf} for place in places]


def _last(items: Iterator[Item]) -> Item:
    return collections.deque(items, maxlen=1).pop()
