"""Prompts that are ready to decode, and the ways to run them."""

import collections
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from mcsd_jax.decode.arguments import make_rows
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.generate import decode
from mcsd_jax.decode.result import RUNNING, FinishReason, Origin, Result
from mcsd_jax.decode.state import Rows
from mcsd_jax.decode.stream import compile_rounds, decode_by_rounds
from mcsd_jax.models.protocol import platform_of
from mcsd_jax.pipeline.answer import Answer
from mcsd_jax.pipeline.batches import bucket, pad_prompts, prompt_keys
from mcsd_jax.pipeline.plan import Plan
from mcsd_jax.pipeline.prompts import Prompt
from mcsd_jax.pipeline.text import Tokenizer
from mcsd_jax.pipeline.text import decode as decode_text
from mcsd_jax.sampling import Sampling
from mcsd_jax.sharding import to_host

Item = TypeVar("Item")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """Prompts with every setting checked and resolved. A prompt appears once for each of its samples.

    Attributes:
        sampling, draft_sampling: with a value per prompt.
        seeds, key_numbers: each prompt's key is its seed's, folded with its number.
    """

    prompts: list[Prompt]
    tokens: list[list[int]]
    tokenizer: Tokenizer
    decoder: Decoder
    plan: Plan
    sampling: Sampling
    draft_sampling: Sampling
    max_new_tokens: int
    stop: tuple[str, ...]
    samples: int
    seeds: list[int]
    key_numbers: list[int]
    batch_size: int

    @property
    def seed(self) -> int:
        """The first prompt's, which is every prompt's unless each was given its own."""
        return self.seeds[0]

    def settings(self, index: int = 0) -> dict[str, Any]:
        """What was resolved for one prompt, for reports."""
        sampling = {name: round(values[index].item(), 7) for name, values in self.sampling.numbers().items()}
        return {"max_new_tokens": self.max_new_tokens, **sampling, **({"stop": list(self.stop)} if self.stop else {})}

    @property
    def shared_sampling(self) -> Sampling:
        """The one `Sampling` of all prompts, in plain numbers."""
        if any((values != values[0]).any() for values in self.sampling.numbers().values()):
            raise ValueError("sampling settings must be the same for every prompt here")
        return jax.tree.map(lambda values: values[0].item(), self.sampling)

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
            return _last(self.run_by_rounds(indices))
        rows = self.rows(indices)
        result = _last(decode_by_rounds(self.decoder, rows)) if self._by_rounds else to_host(decode(self.decoder, rows))
        return [self._answer(index, result, row) for row, index in enumerate(indices)]

    def run_by_rounds(self, indices: Sequence[int]) -> Iterator[list[Answer]]:
        """One batch's answers as they stand after each round. One that has not ended yet has the reason `STOP`."""
        rows = self.rows(indices)
        answers: list[Answer] = []
        stopped = np.zeros(len(rows.prompts), bool)
        for result in decode_by_rounds(self.decoder, rows, stopped):
            latest = [
                answers[row] if stopped[row] else self._answer(index, result, row) for row, index in enumerate(indices)
            ]
            answers = [self._cut_at_stop(index, answer) for index, answer in zip(indices, latest, strict=True)]
            stopped[: len(answers)] |= [cut is not whole for cut, whole in zip(answers, latest, strict=True)]
            yield answers

    def compile(self) -> tuple[float, int]:
        """Compile what `run` begins with for each shape of batch, or fetch it from the cache.

        Returns the seconds taken, and the most bytes that one of those calls needs on a device besides the weights.
        """
        began, programs = time.perf_counter(), []
        for rows in self._each_shape():
            programs += (
                compile_rounds(self.decoder, rows) if self._by_rounds else [decode.lower(self.decoder, rows).compile()]
            )
        needs: list[Any] = [program.memory_analysis() for program in programs]
        # Between rounds, the caches are an output.
        most = max(need.temp_size_in_bytes + need.output_size_in_bytes if need else 0 for need in needs)
        return time.perf_counter() - began, most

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
        sampling, draft_sampling = jax.tree.map(lambda values: values[chosen], (self.sampling, self.draft_sampling))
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

    def _answer(self, index: int, result: Result, row: int) -> Answer:
        length, code = int(result.lengths[row]), int(result.finish_reason[row])
        tokens, reason = (
            result.tokens[row, :length].tolist(),
            FinishReason.STOP if code == RUNNING else FinishReason(code),
        )
        return Answer(
            prompt=self.prompts[index],
            text=self.text(index, tokens[:-1] if reason is FinishReason.EOS else tokens),
            tokens=tokens,
            logprobs=result.logprobs[row, :length].tolist(),
            origins=list(map(Origin, result.origins[row, :length])),
            finish_reason=reason,
            stats=jax.tree.map(lambda counts: int(counts[row]), result.stats),
            plan=self.plan,
            seed=self.seeds[index],
        )

    def _cut_at_stop(self, index: int, answer: Answer) -> Answer:
        """End the answer at the token that completes a stop string, wherever its round happened to end."""
        if not any(stop in answer.text for stop in self.stop):
            return answer
        total = len(answer.tokens)
        for kept in range(max(total - self.decoder.drafter.depth, 1), total + 1):
            so_far = answer.text if kept == total else self.text(index, answer.tokens[:kept])
            if found := [so_far.index(stop) for stop in self.stop if stop in so_far]:
                break
        stats = answer.stats  # every round but the last also emitted one token of the target's own
        accepted, surplus = min(stats.accepted, kept - (stats.rounds - 1)), stats.surplus + total - kept
        return dataclasses.replace(
            answer,
            text=so_far[: min(found)],
            tokens=answer.tokens[:kept],
            logprobs=answer.logprobs[:kept],
            origins=answer.origins[:kept],
            finish_reason=FinishReason.STOP,
            stats=dataclasses.replace(stats, accepted=accepted, surplus=surplus),
        )

    def text(self, index: int, tokens: Sequence[int]) -> str:
        """What `tokens` add to one of the prompts."""
        return decode_text(self.tokenizer, self.tokens[index], tokens)


def _last(items: Iterator[Item]) -> Item:
    return collections.deque(items, maxlen=1).pop()
