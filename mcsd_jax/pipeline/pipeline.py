"""A target, a draft and a tokenizer, behind one call."""

import dataclasses
import functools
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np
from jax.sharding import Mesh
from tqdm.auto import tqdm

from mcsd_jax.core.arrays import whole_number
from mcsd_jax.core.processors import map_rows
from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.core.sharding import Axes, Placement
from mcsd_jax.decode.arguments import require_draft
from mcsd_jax.decode.plan import Plan
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.head import Head
from mcsd_jax.engine import memory
from mcsd_jax.engine.batches import cache_slots, length_bucket
from mcsd_jax.engine.prefix_cache import PrefixCache
from mcsd_jax.loading.drafters import DrafterFiles, means_head
from mcsd_jax.loading.heads import load_head
from mcsd_jax.loading.identity import weights_digest
from mcsd_jax.loading.load import Checkpoint, draft_placement
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.models.families.wrappers import MEDIA
from mcsd_jax.models.layout import layout
from mcsd_jax.models.params import with_weights_of
from mcsd_jax.models.protocol import Model, placement_of, require_model
from mcsd_jax.models.shrink import is_int8
from mcsd_jax.models.transformer import Source
from mcsd_jax.pipeline.answer import Answer
from mcsd_jax.pipeline.defaults import Defaults
from mcsd_jax.pipeline.job import Job
from mcsd_jax.pipeline.stream import Stream
from mcsd_jax.planning.planner import Planner
from mcsd_jax.system.errors import InputError, InputTypeError, PromptTooLongError
from mcsd_jax.system.hosts import agreed
from mcsd_jax.system.jax_cache import keep_compiled_programs
from mcsd_jax.text import vocabulary
from mcsd_jax.text.chat import Chat, as_prompt, as_prompts
from mcsd_jax.text.transcript import Spelling

Name = str | os.PathLike[str]

_MOST_ANSWERS = 2**24
_FILTERS_OFF = {"top_k": 0, "top_p": 1, "min_p": 0}
_PLAN_SETTINGS = {field.name for field in dataclasses.fields(Plan)} - {"drafter"}
_SAMPLING_SETTINGS = {field.name for field in dataclasses.fields(Sampling)}


class Pipeline:
    """Text in, text out, with exactly the target's distribution.

    Args:
        target: the model that answers.
        draft: a faster model with the same tokenizer, a `Drafter`, or None for plain decoding.
        tokenizer: a `transformers` tokenizer, or where to find one; by default the target's own.
        head: an acceptance head for the draft, or its folder.

    Attributes:
        prefix_cache: the texts that it has read lately, with their `nbytes`, a limit `most_bytes`, and `clear()`.
    """

    def __init__(
        self,
        target: Model,
        draft: Model | Drafter | None = None,
        tokenizer: Tokenizer | Name | None = None,
        *,
        head: Head | Name | None = None,
    ) -> None:
        require_model(target, "target")
        head = head if isinstance(head, Head | None) else load_head(head)
        if draft is not None:
            require_draft(draft, head)
        tokenizer = vocabulary.pair_tokenizer(_source(target), None if draft is None else _source(draft), tokenizer)
        if head is not None:
            if draft is None:
                raise InputError("head predicts a draft's acceptance; pass a draft too")
            if head.record.tokenizer not in (None, vocabulary.vocabulary_digest(tokenizer)):
                raise InputError(
                    f"head was trained for {head.record.draft}, which has another tokenizer; train a new one"
                )
        self.planner = Planner(target, draft, head, tokenizer)
        self.prefix_cache = PrefixCache()
        keep_compiled_programs()

    # Read-only, since what the planner remembers is for these models. `update` gives them new weights.
    @property
    def target(self) -> Model:
        return self.planner.target

    @property
    def draft(self) -> Model | Drafter | None:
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
        draft_layers: Sequence[int] | None = None,
        draft_rope_theta: float | None = None,
        int8_target: bool = False,
    ) -> "Pipeline":
        """Load both by hub name or folder. On a mesh the target is split, and so is a large draft.

        Args:
            draft: a small model, or anything that `load_drafter` reads, such as `"mtp"`.
            draft_layers, draft_rope_theta: for `load_drafter`.
            int8_target: as `int8` in `load_model`. The output is then exact for the quantised model.
        """
        # Whatever else can fail does so before the weights are downloaded.
        first, load_draft = Checkpoint.open(target), None
        drafter = (
            None if draft is None else DrafterFiles.head_of(first) if means_head(draft) else DrafterFiles.find(draft)
        )
        if drafter is not None:
            design = drafter.design(first.architecture.shape, draft_layers, draft_rope_theta)
            load_draft = functools.partial(drafter.load, design, dtype=dtype)
        elif draft_layers is not None or draft_rope_theta is not None:
            raise InputError("draft_layers and draft_rope_theta are for an EAGLE-3 or DFlash drafter; leave them out")
        second = None if draft is None or drafter else Checkpoint.open(draft)
        tokenizer = vocabulary.pair_tokenizer(first.source, None if second is None else second.source, tokenizer)
        head = head if isinstance(head, Head | None) else load_head(head)
        model = first.load(dtype, Placement.on(mesh, axes), int8=int8_target)
        if second is not None:
            placement = draft_placement(layout(second.architecture), mesh, axes)
            return cls(model, second.load(dtype, placement), tokenizer, head=head)
        return cls(model, None if load_draft is None else load_draft(model), tokenizer, head=head)

    def update(self, *, target: Any = None, draft: Any = None) -> None:
        """Take new weights, without compiling again, and forget the cached prefixes.

        Each is a model of the same shapes as the old one, or its arrays under `transformers`' names. They are copied
        to the old one's dtype and sharding, so float32 master weights may be given as they are.
        """
        if draft is not None and self.draft is None:
            raise InputError("the pipeline has no draft to update; make one that has")
        self.planner = self.planner.with_models(
            self.target if target is None else with_weights_of(self.target, target, "target"),
            self.draft if draft is None else with_weights_of(self.draft, draft, "draft"),
        )
        self.prefix_cache.clear()
        vars(self).pop("_digests", None)

    @overload
    def generate(self, prompts: Prompt, *, samples: None = None, **settings: Any) -> Answer: ...  # type: ignore[overload-overlap]

    @overload
    def generate(self, prompts: Sequence[Prompt], *, samples: None = None, **settings: Any) -> list[Answer]: ...

    @overload
    def generate(self, prompts: Prompt | Sequence[Prompt], *, samples: int, **settings: Any) -> list[Any]: ...

    def generate(self, prompts: Any, *, samples: int | None = None, progress: bool = True, **settings: Any) -> Any:
        """Answer one prompt, or a list of them. A prompt is a string, a list of chat messages, or token ids.

        Keyword Args:
            max_new_tokens: 128 by default.
            temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, processor,
            logit_bias, min_new_tokens: as in `Sampling`, each one value or one per prompt. Those left out come from
                the checkpoint's `generation_config.json`, which means greedy decoding unless it says `do_sample`.
                With no temperature named, a filter or several `samples` mean temperature 1.
            draft_sampling: a `Sampling` for the draft, if it is to differ.
            stop: strings before which the text ends. They may be special tokens.
            seed: fixes the tokens, for one plan and one release. By default a fresh one is drawn. With one per
                prompt, each gets the answer that it would get alone.
            samples: if given, each prompt gets a list of this many answers in place of one.
            chat: false leaves out the tokenizer's chat template.
            tools, chat_template_kwargs, continue_final_message: as for the tokenizer's `apply_chat_template`.
            eos_ids: by default the target's own, the tokenizer's, and the one that ends a turn of its template.
            top_logprobs: how many of the likeliest tokens to report in the place of each new one.
            skip_special_tokens: false keeps them in the text, the end token included.
            tree, verifier, stop_threshold, min_depth, tree_attention, use_head, int8_draft, draft_vocabulary, lookup,
            tail_rows: as in `Plan`. The default `tree="auto"` is the plan expected to be fastest on this device, which
                may be plain decoding. A named tree gets the rule that suits it best, and nothing else unasked.
            plan: an earlier `answer.plan`, or its `to_dict()`, to repeat.
            batch_size: slots, each refilled as its answer ends; by default as many as suit the device and its memory.
            prefix_cache: false reads every prompt whole, and keeps nothing.
            progress: false hides the bar that several batches get.
        """
        prompts, single = as_prompts(prompts)
        job = self.prepare(prompts, samples=1 if samples is None else samples, **settings)
        quiet = not progress or len(job.batches()) < 2
        answers: list[Any] = list(tqdm(job.answers(), total=len(job.prompts), unit="answer", disable=quiet))
        if samples is not None:
            answers = [answers[first : first + samples] for first in range(0, len(answers), samples)]
        return answers[0] if single else answers

    def stream(self, prompt: Prompt, **settings: Any) -> Stream:
        """Yield one prompt's text as it is made. The settings are those of `generate`, and so is `stream.answer`."""
        if "samples" in settings:
            raise InputTypeError("a stream is one answer; use generate for several samples")
        settings.pop("progress", None)  # it has no bar to hide
        return Stream(self.prepare([as_prompt(prompt)], **settings))

    def prepare(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        max_new_tokens: int | None = None,
        draft_sampling: Sampling | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | Sequence[int] | None = None,
        samples: int = 1,
        chat: bool = True,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        eos_ids: Sequence[int] | None = None,
        top_logprobs: int = 0,
        skip_special_tokens: bool = True,
        plan: Plan | Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        prefix_cache: bool = True,
        **settings: Any,
    ) -> Job:
        """Check every prompt and resolve the settings of `generate`, before anything is decoded."""
        if unknown := settings.keys() - _PLAN_SETTINGS - _SAMPLING_SETTINGS:
            raise InputTypeError(f"generate has no setting {min(unknown)!r}; see help(Pipeline.generate)")
        given = {name: value for name, value in settings.items() if value is not None}
        prompts, stop = as_prompts(prompts)[0], _stop_strings(self._defaults.stop if stop is None else stop)
        samples = whole_number(samples, "samples", least=1, most=_MOST_ANSWERS // max(len(prompts), 1))
        reader = Chat(self.tokenizer, chat, tools, chat_template_kwargs, continue_final_message)
        tokens = [self._encode(reader, prompt, f"prompt {number}") for number, prompt in enumerate(prompts, 1)]
        sampling = self._sampling({name: given[name] for name in given.keys() & _SAMPLING_SETTINGS}, samples)
        sampling = sampling.for_batch(len(prompts))
        if not isinstance(draft_sampling, Sampling | None):
            raise InputTypeError(f"draft_sampling must be a mcsd.Sampling, got {draft_sampling!r:.80}")
        draft_sampling = (draft_sampling or sampling).for_batch(len(prompts), "draft_sampling")
        sampling.for_model(self.target.vocab_size, np.zeros(0, np.int32))  # checks the biased ids
        rows = np.repeat(np.arange(len(prompts)), samples)
        seeds, key_numbers = _seeds(seed, len(prompts), samples)

        context_length = self.target.context_length
        max_new_tokens = 128 if max_new_tokens is None else whole_number(max_new_tokens, "max_new_tokens", least=1)
        max_new_tokens = min(max_new_tokens, context_length)
        length = length_bucket(max_new_tokens, context_length)
        slots = cache_slots(tokens, length, context_length)
        batch_size = memory.batch_size_for(self.target, self.draft, batch_size, rows=len(rows), slots=slots)
        # Last, since it may take a while to measure.
        named = {name: given[name] for name in given.keys() & _PLAN_SETTINGS}
        plan = self.planner.resolve(plan, batch_size, named, seeded=seed is not None and not np.all(sampling.greedy))
        if prefix_cache and self.prefix_cache.most_bytes is None:
            self.prefix_cache.most_bytes = memory.prefix_bytes(self.target)
        decoder = self.planner.decoder(plan, length, self.eos_ids if eos_ids is None else eos_ids, top_logprobs)
        memory.check_tree(decoder, self.draft if plan.tree else None, batch_size, slots)
        if plan.tree and reader.thinks:
            self.planner.drafter_warnings.with_thinking_on()
        unusual: dict[str, Any] = {"stop": list(stop)} if stop else {}
        unusual |= {} if eos_ids is None else {"eos_ids": decoder.eos_ids.tolist()}
        unusual |= {"top_logprobs": decoder.top_logprobs} if top_logprobs else {}
        unusual |= {} if skip_special_tokens else {"skip_special_tokens": False}
        return Job(
            prompts=[prompts[row] for row in rows],
            tokens=[tokens[row] for row in rows],
            spelling=Spelling(self.tokenizer),
            stop=stop,
            skip_special_tokens=skip_special_tokens,
            unusual=unusual,
            max_new_tokens=max_new_tokens,
            sampling=map_rows(lambda values: values[rows], sampling),
            draft_sampling=map_rows(lambda values: values[rows], draft_sampling),
            samples=samples,
            seeds=seeds,
            key_numbers=key_numbers,
            plan=plan,
            batch_size=batch_size,
            decoder=decoder,
            drafter_warnings=self.planner.drafter_warnings,
            prefixes=self.prefix_cache if prefix_cache else None,
        )

    @property
    def default_sampling(self) -> Sampling:
        """What the checkpoint's `generation_config.json` asks for."""
        return self._defaults.sampling

    @property
    def eos_ids(self) -> tuple[int, ...]:
        """The tokens that end an answer by default: some checkpoints name theirs only in the tokenizer."""
        named = (*self.target.eos_ids, *Chat(self.tokenizer).end_tokens())
        return tuple(dict.fromkeys(int(token) for token in named if 0 <= token < self.target.vocab_size))

    def describe(self) -> dict[str, Any]:
        """The models, for reports."""
        models = {"target": self.target, "draft": self.draft}
        names = {role: model and _source(model).name for role, model in models.items()}
        mesh = placement_of(self.target).mesh
        placing = {"dtype": str(getattr(self.target, "dtype", None)), "mesh": mesh and dict(mesh.shape)}
        return names | placing | ({"int8_target": True} if is_int8(self.target) else {}) | self._digests

    def encode(
        self,
        prompt: Prompt,
        *,
        chat: bool = True,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        name: str = "prompt",
    ) -> list[int]:
        """The tokens that the target reads. If it cannot, the error calls the prompt by `name`."""
        reader = Chat(self.tokenizer, chat, tools, chat_template_kwargs, continue_final_message)
        return self._encode(reader, as_prompt(prompt), name)

    @functools.cached_property
    def _digests(self) -> dict[str, str | None]:
        held = {"target": self.target, "draft": self.draft, "head": self.head}
        return {f"{role}_weights_sha256": None if each is None else weights_digest(each) for role, each in held.items()}

    @functools.cached_property
    def _defaults(self) -> Defaults:
        return Defaults.of(_source(self.target))

    def _sampling(self, given: dict[str, Any], samples: int) -> Sampling:
        """The checkpoint's, with `given` on top. Its bias stays, for the tokens that a given one does not name."""
        if "temperature" not in given:
            if named := [f"{key}={value!r:.40}" for key, value in self._defaults.unapplied.items()]:
                raise InputError(
                    f"{_source(self.target).name} asks for {', '.join(named)}, which is not implemented; "
                    "name a temperature of your own to decode without it, such as 0 for greedy decoding"
                )
            filters = (np.any(np.asarray(given.get(name, off)) != off) for name, off in _FILTERS_OFF.items())
            if self.default_sampling.temperature == 0 and (samples > 1 or any(filters)):
                given["temperature"] = 1.0  # neither means anything when greedy
        own, bias = self.default_sampling.logit_bias, given.get("logit_bias")

        def merged(row: Any) -> Any:
            return {str(token): add for token, add in [*own.items(), *row.items()]} if isinstance(row, Mapping) else row  # type: ignore[union-attr]

        if own and bias is not None:
            given["logit_bias"] = (
                [merged(row or {}) for row in bias] if isinstance(bias, list | tuple) else merged(bias)
            )
        return dataclasses.replace(self.default_sampling, **given)

    def _encode(self, reader: Chat, prompt: Prompt, name: str) -> list[int]:
        try:
            tokens = reader.encode(prompt)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if not 0 < len(tokens) <= self.target.context_length:
            raise (PromptTooLongError if tokens else InputError)(
                f"{name} has {len(tokens)} tokens, and the model's context holds 1 to "
                f"{self.target.context_length}; change its length"
            )
        if outside := [token for token in tokens if not 0 <= token < self.target.vocab_size]:
            raise InputError(
                f"{name} has token id {outside[0]}, but the model's ids are 0 to {self.target.vocab_size - 1}; "
                "use the model's own tokenizer, and no padding"
            )
        if media := set(_source(self.target).config.get(MEDIA, ())).intersection(tokens):
            raise InputError(
                f"{name} has token id {min(media)}, which stands for an image, a video or a sound; "
                "only the text model is loaded, so leave it out"
            )
        return tokens


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = (
        tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else () if stop is None else (stop,)
    )
    if not all(isinstance(each, str) and each for each in strings):
        raise InputError(f"stop must be strings that are not empty, got {stop!r}")
    return strings


def _seeds(seed: Any, prompts: int, samples: int) -> tuple[list[int], list[int]]:
    """Each sample's seed, and its number among those that share the seed."""
    if np.ndim(seed) == 0:
        seed = agreed(secrets.randbits(31)) if seed is None else whole_number(seed, "seed", least=0)
        return [seed] * (prompts * samples), list(range(prompts * samples))
    if len(seed) != prompts:
        raise InputError(f"seed must be one number or one per prompt ({prompts}), got {len(seed)}")
    return [whole_number(each, "seed", least=0) for each in seed for _ in range(samples)], [*range(samples)] * prompts


def _source(model: Model | Drafter) -> Source:
    source = getattr(model, "source", None)
    return source if isinstance(source, Source) else Source({}, name=type(model).__name__)
