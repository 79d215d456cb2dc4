"""A target, a draft and a tokenizer, behind one call."""

import dataclasses
import functools
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, overload

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm.auto import tqdm

from mcsd_jax.arrays import whole_number
from mcsd_jax.checkpoints.heads import load_head
from mcsd_jax.checkpoints.load import Checkpoint, draft_placement
from mcsd_jax.draft.head import Head
from mcsd_jax.models.protocol import Model, placement_of, require_model
from mcsd_jax.models.transformer import Source
from mcsd_jax.pipeline import memory, text
from mcsd_jax.pipeline.answer import Answer
from mcsd_jax.pipeline.batches import cache_slots, length_bucket
from mcsd_jax.pipeline.compilation import keep_compiled_programs
from mcsd_jax.pipeline.identity import weights_digest
from mcsd_jax.pipeline.job import Job
from mcsd_jax.pipeline.plan import Plan
from mcsd_jax.pipeline.planner import Planner
from mcsd_jax.pipeline.prompts import Prompt, is_conversation
from mcsd_jax.pipeline.stream import Stream
from mcsd_jax.pipeline.text import Tokenizer
from mcsd_jax.sampling import Sampling
from mcsd_jax.sharding import Axes, Placement, agreed

Name = str | os.PathLike[str]

_PLAN_SETTINGS = {field.name for field in dataclasses.fields(Plan)}
_SAMPLING_SETTINGS = {field.name for field in dataclasses.fields(Sampling)}


class Pipeline:
    """Text in, text out, with exactly the target's distribution.

    Args:
        target: the model that answers.
        draft: a faster model with the same tokenizer, or None for plain decoding.
        tokenizer: a `transformers` tokenizer, or where to find one; by default the target's own.
        head: an acceptance head for the draft, or its folder.
    """

    def __init__(
        self,
        target: Model,
        draft: Model | None = None,
        tokenizer: Tokenizer | Name | None = None,
        *,
        head: Head | Name | None = None,
    ) -> None:
        require_model(target, "target")
        head = head if isinstance(head, Head | None) else load_head(head)
        if draft is not None:
            require_model(draft, "draft")
        tokenizer = text.pair_tokenizer(_source(target), None if draft is None else _source(draft), tokenizer)
        if head is not None:
            if draft is None:
                raise ValueError("head predicts a draft's acceptance; pass a draft too")
            head.check_fits(draft)
            if head.record.tokenizer not in (None, text.vocabulary_digest(tokenizer)):
                raise ValueError(
                    f"head was trained for {head.record.draft}, which has another tokenizer; train a new one"
                )
        self.planner = Planner(target, draft, head, tokenizer)
        keep_compiled_programs()

    # Read-only, since what the planner remembers is for these models. For others, make another pipeline.
    @property
    def target(self) -> Model:
        return self.planner.target

    @property
    def draft(self) -> Model | None:
        return self.planner.draft

    @property
    def head(self) -> Head | None:
        return self.planner.head

    @property
    def tokenizer(self) -> Tokenizer:
        return self.planner.tokenizer

    @classmethod
    def from_pretrained(
        cls,
        target: Name,
        draft: Name | None = None,
        *,
        dtype: Any = "auto",
        mesh: Mesh | None = None,
        axes: Axes | None = None,
        head: Head | Name | None = None,
        tokenizer: Tokenizer | Name | None = None,
    ) -> "Pipeline":
        """Load both models by hub name or folder. On a mesh the target is split, and so is a large draft."""
        first, second = Checkpoint.open(target), None if draft is None else Checkpoint.open(draft)
        # Whatever else can fail does so before the weights are downloaded.
        tokenizer = text.pair_tokenizer(first.source, None if second is None else second.source, tokenizer)
        head = head if isinstance(head, Head | None) else load_head(head)
        return cls(
            first.load(dtype, Placement.on(mesh, axes)),
            None if second is None else second.load(dtype, draft_placement(second.architecture, mesh, axes)),
            tokenizer,
            head=head,
        )

    @overload
    def generate(self, prompts: Prompt, *, samples: None = None, **settings: Any) -> Answer: ...  # type: ignore[overload-overlap]

    @overload
    def generate(self, prompts: Sequence[Prompt], *, samples: None = None, **settings: Any) -> list[Answer]: ...

    @overload
    def generate(self, prompts: Prompt | Sequence[Prompt], *, samples: int, **settings: Any) -> list[Any]: ...

    def generate(self, prompts: Any, *, samples: int | None = None, progress: bool = True, **settings: Any) -> Any:
        """Answer one prompt, or a list of them. A prompt is a string or a list of chat messages.

        Keyword Args:
            max_new_tokens: 128 by default.
            temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, processor:
                as in `Sampling`, each one value or one per prompt. Those left out come from the checkpoint's
                `generation_config.json`, which means greedy decoding unless it says `do_sample`.
            draft_sampling: a `Sampling` for the draft, if it is to differ.
            stop: strings before which the text ends.
            seed: fixes the tokens, for one plan and one release. By default a fresh one is drawn. With one per
                prompt, each gets the answer that it would get alone.
            samples: if given, each prompt gets a list of this many answers in place of one.
            chat: false leaves out the tokenizer's chat template.
            eos_ids: by default the target's own.
            tree, verifier, stop_threshold, min_depth, tree_attention, use_head, int8_draft, draft_vocabulary, lookup:
                as in `Plan`. The default `tree="auto"` is the plan expected to be fastest on this device, which may be
                plain decoding. A named tree gets the rule that suits it best, and nothing else that is not asked for.
            plan: an earlier `answer.plan`, or its `to_dict()`, to repeat.
            batch_size: prompts decoded at once; by default as many as suit the device and fit its memory.
            progress: false hides the bar that several batches get.
        """
        single = isinstance(prompts, str) or is_conversation(prompts)
        job = self.prepare([prompts] if single else prompts, samples=1 if samples is None else samples, **settings)
        quiet = not progress or len(job.batches()) < 2
        answers: list[Any] = list(tqdm(job.answers(), total=len(job.prompts), unit="answer", disable=quiet))
        if samples is not None:
            answers = [answers[first : first + samples] for first in range(0, len(answers), samples)]
        return answers[0] if single else answers

    def stream(self, prompt: Prompt, **settings: Any) -> Stream:
        """Yield one prompt's text as it is made. The settings are those of `generate`, and so is `stream.answer`."""
        if "samples" in settings:
            raise TypeError("a stream is one answer; use generate for several samples")
        settings.pop("progress", None)  # it has no bar to hide
        return Stream(self.prepare([prompt], **settings))

    def prepare(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int = 128,
        draft_sampling: Sampling | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | Sequence[int] | None = None,
        samples: int = 1,
        chat: bool = True,
        eos_ids: Sequence[int] | None = None,
        plan: Plan | Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        **settings: Any,
    ) -> Job:
        """Check every prompt and resolve the settings of `generate`, before anything is decoded."""
        if unknown := settings.keys() - _PLAN_SETTINGS - _SAMPLING_SETTINGS:
            raise TypeError(f"generate has no setting {min(unknown)!r}; see help(Pipeline.generate)")
        given = {name: value for name, value in settings.items() if value is not None}
        prompts, stop = list(prompts), (stop,) if isinstance(stop, str) else tuple(stop or ())
        if not all(isinstance(each, str) and each for each in stop):
            raise ValueError(f"stop must be strings that are not empty, got {stop!r}")
        tokens = [self.encode(prompt, chat=chat, name=f"prompt {number}") for number, prompt in enumerate(prompts, 1)]
        sampling = dataclasses.replace(
            self.default_sampling, **{name: given[name] for name in given.keys() & _SAMPLING_SETTINGS}
        ).for_batch(len(prompts))
        draft_sampling = (draft_sampling or sampling).for_batch(len(prompts), "draft_sampling")
        rows = np.repeat(np.arange(len(prompts)), whole_number(samples, "samples", least=1))
        seeds, key_numbers = _seeds(seed, len(prompts), samples)

        context_length = self.target.context_length
        max_new_tokens = min(whole_number(max_new_tokens, "max_new_tokens", least=1), context_length)
        length = length_bucket(max_new_tokens, context_length)
        slots = cache_slots(tokens, length, context_length)
        batch_size = memory.batch_size_for(self.target, self.draft, batch_size, rows=len(rows), slots=slots)
        # Last, since it may take a while to measure.
        plan = self.planner.resolve(plan, batch_size, {name: given[name] for name in given.keys() & _PLAN_SETTINGS})
        decoder = self.planner.decoder(plan, length, eos_ids)
        memory.check_tree(decoder, batch_size, slots)
        return Job(
            prompts=[prompts[row] for row in rows],
            tokens=[tokens[row] for row in rows],
            tokenizer=self.tokenizer,
            stop=stop,
            max_new_tokens=max_new_tokens,
            sampling=jax.tree.map(lambda values: values[rows], sampling),
            draft_sampling=jax.tree.map(lambda values: values[rows], draft_sampling),
            samples=samples,
            seeds=seeds,
            key_numbers=key_numbers,
            plan=plan,
            batch_size=batch_size,
            decoder=decoder,
        )

    @property
    def default_sampling(self) -> Sampling:
        """What the checkpoint's `generation_config.json` asks for."""
        config = _source(self.target).generation_config
        names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        asked = Sampling(**{name: config[name] for name in names if config.get(name) is not None})
        return asked if config.get("do_sample") else dataclasses.replace(asked, temperature=0.0)

    def describe(self) -> dict[str, Any]:
        """The models, for reports."""
        models = {"target": self.target, "draft": self.draft}
        names = {role: model and _source(model).name for role, model in models.items()}
        mesh = placement_of(self.target).mesh
        placing = {"dtype": str(getattr(self.target, "dtype", None)), "mesh": mesh and dict(mesh.shape)}
        return names | placing | self._digests

    @functools.cached_property
    def _digests(self) -> dict[str, str | None]:
        held = {"target": self.target, "draft": self.draft, "head": self.head}
        return {f"{role}_weights_sha256": None if each is None else weights_digest(each) for role, each in held.items()}

    def encode(self, prompt: Prompt, *, chat: bool = True, name: str = "prompt") -> list[int]:
        """The tokens that the target reads. If it cannot, the error calls the prompt by `name`."""
        try:
            tokens = text.encode(self.tokenizer, prompt, chat=chat)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if not 0 < len(tokens) <= self.target.context_length:
            raise ValueError(
                f"{name} has {len(tokens)} tokens, and the model's context holds 1 to "
                f"{self.target.context_length}; change its length"
            )
        if max(tokens) >= self.target.vocab_size:
            raise ValueError(
                f"{name} has token id {max(tokens)}, but the model has only {self.target.vocab_size} "
                "tokens; use the model's own tokenizer"
            )
        return tokens


def _seeds(seed: Any, prompts: int, samples: int) -> tuple[list[int], list[int]]:
    """Each sample's seed, and its number among those that share the seed."""
    if np.ndim(seed) == 0:
        seed = agreed(secrets.randbits(31)) if seed is None else whole_number(seed, "seed", least=0)
        return [seed] * (prompts * samples), list(range(prompts * samples))
    if len(seed) != prompts:
        raise ValueError(f"seed must be one number or one per prompt ({prompts}), got {len(seed)}")
    return [whole_number(each, "seed", least=0) for each in seed for _ in range(samples)], [*range(samples)] * prompts


def _source(model: Model) -> Source:
    source = getattr(model, "source", None)
    return source if isinstance(source, Source) else Source({}, name=type(model).__name__)
