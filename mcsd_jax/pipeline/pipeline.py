"""A target, a draft and a tokenizer, behind one call."""

import dataclasses
import functools
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, overload

from jax.sharding import Mesh

from mcsd_jax import hardware
from mcsd_jax.arrays import whole_number
from mcsd_jax.checkpoints.heads import load_head
from mcsd_jax.checkpoints.load import Checkpoint, draft_placement
from mcsd_jax.decode.arguments import make_decoder
from mcsd_jax.draft.head import Head
from mcsd_jax.models.protocol import Model, placement_of, require_model
from mcsd_jax.models.quantize import quantize
from mcsd_jax.models.transformer import Source, Transformer
from mcsd_jax.pipeline import text
from mcsd_jax.pipeline.answer import Answer
from mcsd_jax.pipeline.batches import bucket, length_bucket
from mcsd_jax.pipeline.compilation import keep_compiled_programs
from mcsd_jax.pipeline.job import Job
from mcsd_jax.pipeline.plan import Plan, default_plan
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
        self.target, self.draft = target, draft
        self.head = head if isinstance(head, Head | None) else load_head(head)
        if draft is not None:
            require_model(draft, "draft")
        self.tokenizer = text.pair_tokenizer(_source(target), None if draft is None else _source(draft), tokenizer)
        if self.head is not None:
            if draft is None:
                raise ValueError("head predicts a draft's acceptance; pass a draft too")
            self.head.check_fits(draft)
            if self.head.record.tokenizer not in (None, text.vocabulary_digest(self.tokenizer)):
                raise ValueError(
                    f"head was trained for {self.head.record.draft}, which has another tokenizer; train a new one"
                )
        keep_compiled_programs()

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
    def generate(self, prompts: Prompt, **settings: Any) -> Answer: ...  # type: ignore[overload-overlap]

    @overload
    def generate(self, prompts: Sequence[Prompt], **settings: Any) -> list[Answer]: ...

    def generate(self, prompts: Any, **settings: Any) -> Answer | list[Answer]:
        """Answer one prompt, or a list of them. A prompt is a string or a list of chat messages.

        Keyword Args:
            max_new_tokens: 128 by default.
            temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, processor:
                as in `Sampling`, each one value or one per prompt. Those left out come from the checkpoint's
                `generation_config.json`, which means greedy decoding unless it says `do_sample`.
            draft_sampling: a `Sampling` for the draft, if it is to differ.
            stop: strings before which the text ends.
            seed: fixes the tokens, for one plan and one release. By default a fresh one is drawn.
            chat: false leaves out the tokenizer's chat template.
            eos_ids: by default the target's own.
            tree, verifier, stop_threshold, min_depth, tree_attention, use_head, int8_draft, lookup: as in `Plan`.
                Without `tree`, the plan is the fastest known for this device.
            plan: an earlier `answer.plan`, or its `to_dict()`, to repeat.
            batch_size: prompts decoded at once.
        """
        single = isinstance(prompts, str) or is_conversation(prompts)
        answers = list(self.prepare([prompts] if single else prompts, **settings).answers())
        return answers[0] if single else answers

    def stream(self, prompt: Prompt, **settings: Any) -> Stream:
        """Yield one prompt's text as it is made. The settings are those of `generate`, and so is `stream.answer`."""
        return Stream(self.prepare([prompt], **settings))

    def prepare(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int = 128,
        draft_sampling: Sampling | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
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
        tokens = [self._encode(prompt, index, chat) for index, prompt in enumerate(prompts)]
        if batch_size is None:
            batch_size = hardware.default_batch() * placement_of(self.target).data_ways
        batch_size = min(whole_number(batch_size, "batch_size", least=1), bucket(len(prompts)))
        plan = self._plan(plan, batch_size, {name: given[name] for name in given.keys() & _PLAN_SETTINGS})
        sampling = dataclasses.replace(
            self.default_sampling, **{name: given[name] for name in given.keys() & _SAMPLING_SETTINGS}
        )
        context_length = self.target.context_length
        max_new_tokens = min(whole_number(max_new_tokens, "max_new_tokens", least=1), context_length)
        decoder = make_decoder(
            self.target,
            None if plan.tree is None else self._int8_draft if plan.int8_draft else self.draft,
            max_new_tokens=length_bucket(max_new_tokens, context_length),
            tree=plan.tree or "1",
            verifier=plan.verifier,
            eos_ids=eos_ids,
            head=self.head if plan.use_head else None,
            adaptive=plan.stop_threshold is not None,
            min_depth=plan.min_depth,
            tree_attention=plan.tree_attention,
            lookup=plan.lookup,
        )
        return Job(
            prompts=prompts,
            tokens=tokens,
            tokenizer=self.tokenizer,
            stop=stop,
            max_new_tokens=max_new_tokens,
            sampling=sampling.for_batch(len(prompts)),
            draft_sampling=(draft_sampling or sampling).for_batch(len(prompts), "draft_sampling"),
            seed=agreed(secrets.randbits(31)) if seed is None else whole_number(seed, "seed", least=0),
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
        return names | {"dtype": str(getattr(self.target, "dtype", None)), "mesh": mesh and dict(mesh.shape)}

    @functools.cached_property
    def _int8_draft(self) -> Model:
        return quantize(self.draft)  # type: ignore[arg-type]

    def _plan(self, plan: Plan | Mapping[str, Any] | None, batch: int, given: Mapping[str, Any]) -> Plan:
        if plan is None and self.draft is None:
            plan = Plan()
        elif plan is None and "tree" not in given and given.get("tree_attention", True):
            placement = placement_of(self.target)
            can_quantize = isinstance(self.draft, Transformer) and placement.mesh is None
            plan = default_plan(max(batch // placement.data_ways, 1), can_quantize=can_quantize)
            plan = dataclasses.replace(plan, use_head=self.head is not None)
        elif plan is None:
            plan = Plan(tree="4x2x2", use_head=self.head is not None)
        plan = dataclasses.replace(plan if isinstance(plan, Plan) else Plan.from_dict(plan), **given)
        if self.draft is None and plan.tree is not None:
            raise ValueError(f"the tree {plan.tree} needs a draft model; give the pipeline one, or leave the tree out")
        if plan.use_head and self.head is None:
            raise ValueError("the plan uses an acceptance head; give the pipeline one with head=")
        return plan

    def _encode(self, prompt: Prompt, index: int, chat: bool) -> list[int]:
        try:
            tokens = text.encode(self.tokenizer, prompt, chat=chat)
        except ValueError as error:
            raise ValueError(f"prompt {index + 1}: {error}") from None
        if not 0 < len(tokens) <= self.target.context_length:
            raise ValueError(
                f"prompt {index + 1} has {len(tokens)} tokens, and the model's context holds 1 to "
                f"{self.target.context_length}; change its length"
            )
        if max(tokens) >= self.target.vocab_size:
            raise ValueError(
                f"prompt {index + 1} has token id {max(tokens)}, but the model has only {self.target.vocab_size} "
                "tokens; use the model's own tokenizer"
            )
        return tokens


def _source(model: Model) -> Source:
    source = getattr(model, "source", None)
    return source if isinstance(source, Source) else Source({}, name=type(model).__name__)
