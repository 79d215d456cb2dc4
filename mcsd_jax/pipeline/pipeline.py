"""A target, a draft and a tokenizer, behind one call."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, overload

from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array
from tqdm.auto import tqdm

from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.sharding import Axes
from mcsd_jax.decode.plan import Plan
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.convert import as_drafter
from mcsd_jax.draft.head_function import AnyHead, HeadLike
from mcsd_jax.draft.translated import untranslated, with_model_changed
from mcsd_jax.engine import memory
from mcsd_jax.engine.answer import Answer
from mcsd_jax.engine.prefix_cache import PrefixCache
from mcsd_jax.engine.resolver import Resolver
from mcsd_jax.engine.scoring import score_texts
from mcsd_jax.loading.end_tokens import with_end_tokens
from mcsd_jax.loading.identity import model_identity, weights_digest
from mcsd_jax.loading.load import Checkpoint
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.models.protocol import Model, backbone, placement_of, require_model
from mcsd_jax.models.shrink import is_int8
from mcsd_jax.models.weight_updates import with_weights_of
from mcsd_jax.pipeline import translation
from mcsd_jax.pipeline.endings import Ending, as_endings, scored_texts
from mcsd_jax.pipeline.job import Job
from mcsd_jax.pipeline.preparing import as_requests, prepare_job
from mcsd_jax.pipeline.pretrained import Name, check_draft_and_head, load_models, opened_head
from mcsd_jax.pipeline.stream import Stream
from mcsd_jax.planning.planner import Planner
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.system.jax_cache import keep_compiled_programs
from mcsd_jax.text import vocabulary
from mcsd_jax.text.chat import as_prompt, as_prompts
from mcsd_jax.text.request import Request

Prompts = Prompt | Request | Sequence[Prompt | Request]

_QUIET_ENDINGS = 16  # Scoring shows a progress bar only for more endings than this.


class Pipeline:
    """Generates text by speculative decoding, with exactly the target model's distribution.

    Args:
        target: the model that answers.
        draft: a faster model with the same tokenizer, a `Drafter`, or None. With none, the default plan may still
            draft from a request's own text, and `tree="none"` is plain decoding.
        tokenizer: a `transformers` tokenizer, or where to find one; by default the target's own.
        head: predicts whether a drafted token will be accepted: an acceptance head, its folder, or a function
            `(q, token) -> chance`, as in `generate`.
        translate_draft: takes a draft model with another tokenizer, through `mcsd.translate_draft`.

    Attributes:
        prefix_cache: the texts that it has prefilled lately, with their `nbytes`, a limit `most_bytes`, and `clear()`.
    """

    def __init__(
        self,
        target: Model,
        draft: Model | Drafter | None = None,
        tokenizer: Tokenizer | Name | None = None,
        *,
        head: HeadLike | Name | None = None,
        translate_draft: bool = False,
    ) -> None:
        require_model(target, "target")
        head = opened_head(head)
        if translate_draft:
            tokenizer = vocabulary.pair_tokenizer(backbone(target).source, None, tokenizer)
            draft = translation.translate_draft(draft, target, tokenizer=tokenizer)  # type: ignore[arg-type]
        sources = (
            backbone(target).source,
            None if draft is None else backbone(as_drafter(draft, head)).source,
        )
        tokenizer = vocabulary.pair_tokenizer(*sources, tokenizer)
        check_draft_and_head(draft, head, tokenizer)
        self.planner = Planner(
            with_end_tokens(target, tokenizer), with_end_tokens(draft, tokenizer), head, tokenizer
        )
        self.resolver = Resolver(self.target, tokenizer)
        self.prefix_cache = PrefixCache()
        keep_compiled_programs()

    # The models are read-only properties, since the planner's timings and plans hold only for these models. Use
    # `update` to give them new weights.
    @property
    def target(self) -> Model:
        return self.planner.target

    @property
    def draft(self) -> Model | Drafter | None:
        return self.planner.draft

    @property
    def head(self) -> AnyHead | None:
        return self.planner.head

    @property
    def tokenizer(self) -> Tokenizer:
        return self.planner.tokenizer

    @classmethod
    def from_pretrained(
        cls,
        target: Name | Checkpoint,
        draft: Name | None = None,
        *,
        dtype: DTypeLike = "auto",
        mesh: Mesh | None = None,
        axes: Axes | None = None,
        head: HeadLike | Name | None = None,
        tokenizer: Tokenizer | Name | None = None,
        draft_layers: Sequence[int] | None = None,
        draft_rope_theta: float | None = None,
        translate_draft: bool = False,
        int8_target: bool = False,
    ) -> "Pipeline":
        """Loads both models by hub name or folder. On a mesh the target is split, and so is a large draft.

        Args:
            draft: a small model, or anything that `load_drafter` reads, such as `"mtp"`. If a drafter is seldom
                accepted, other interpretations of its config are tried.
                `"suffix"` drafts from its own earlier answers.
            draft_layers, draft_rope_theta: for `load_drafter`.
            translate_draft: takes a draft model with another tokenizer, through `mcsd.translate_draft`.
            int8_target: as `int8` in `load_model`. The output is then exact for the quantised model.
        """
        loaded = load_models(
            target,
            draft,
            dtype=dtype,
            mesh=mesh,
            axes=axes,
            head=head,
            tokenizer=tokenizer,
            draft_layers=draft_layers,
            draft_rope_theta=draft_rope_theta,
            translate_draft=translate_draft,
            int8_target=int8_target,
        )
        return cls(
            loaded.target,
            loaded.draft,
            loaded.tokenizer,
            head=loaded.head,
            translate_draft=translate_draft,
        )

    def update(
        self,
        *,
        target: Model | Mapping[str, Array] | None = None,
        draft: Model | Drafter | Mapping[str, Array] | None = None,
    ) -> None:
        """Takes new weights, without compiling again, and forgets the cached prefixes.

        Each is a model of the same shapes as the old one, or its arrays under `transformers`' names. They are copied
        to the old one's dtype and sharding, so float32 master weights may be given as they are.
        """
        if draft is not None and self.draft is None:
            raise InputError("the pipeline has no draft to update; make one that has")
        take_weights = functools.partial(with_weights_of, new=untranslated(draft), name="draft")
        self.planner = self.planner.with_models(
            self.target if target is None else with_weights_of(self.target, target, "target"),
            self.draft if draft is None else with_model_changed(self.draft, take_weights),
        )
        self.resolver = Resolver(self.target, self.tokenizer)
        self.prefix_cache.clear()
        vars(self).pop("_digests", None)

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompts: Prompt | Request, *, samples: None = None, **settings: Any
    ) -> Answer: ...

    @overload
    def generate(
        self, prompts: Sequence[Prompt | Request], *, samples: None = None, **settings: Any
    ) -> list[Answer]: ...

    @overload
    def generate(self, prompts: Prompts, *, samples: int, **settings: Any) -> list[Any]: ...

    def generate(
        self,
        prompts: Prompts,
        *,
        samples: int | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> Any:
        """Answers one prompt, or a list of them. A prompt is a string, chat messages, token ids or a `Request`.

        Keyword Args:
            settings: any of a `Request`, for the prompts that do not have their own. A number, a `logit_bias` or a
                `processor` may also be a list with one value per prompt. With one `seed` per prompt, each gets the
                answer that it would get alone.
            samples: if given, each prompt gets a list of this many answers in place of one. If no temperature is
                named, several samples mean temperature 1.
            tree, verifier, stop_threshold, min_depth, tree_attention, use_head, int8_draft, int4_draft,
            draft_vocabulary, lookup, tail_rows, node_threshold, adaptive, draft_forced: as in `Plan`. The default
                verifier is "coupled". The default `tree="auto"` is the plan that is expected to be fastest on this
                device, which may be plain decoding.
            plan: an earlier `answer.plan`, or its `to_dict()`, to repeat.
            batch_size: slots, each refilled as its answer ends; by default as many as suit the device and its memory.
            prefix_cache: false prefills every prompt whole, and keeps nothing.
            progress: false hides the progress bar, which is shown when there is more than one batch.
        """
        prompts, single = as_requests(prompts)
        job = self.prepare(prompts, samples=1 if samples is None else samples, **settings)
        quiet = not progress or len(job) <= job.batch_size
        answers: list[Any] = list(tqdm(job.answers(), total=len(job), unit="answer", disable=quiet))
        if samples is not None:
            answers = [
                answers[first : first + samples] for first in range(0, len(answers), samples)
            ]
        return answers[0] if single else answers

    def stream(self, prompt: Prompt | Request, **settings: Any) -> Stream:
        """Yields one prompt's text as it is made, with the settings of `generate`.

        Afterwards, `stream.answer` is the `Answer` that `generate` would return.
        """
        if "samples" in settings:
            raise InputTypeError("a stream is one answer; use generate for several samples")
        settings.pop("progress", None)  # A stream has no bar to hide.
        return Stream(
            self.prepare([prompt if isinstance(prompt, Request) else as_prompt(prompt)], **settings)
        )

    def prepare(
        self,
        prompts: Prompts,
        *,
        samples: int = 1,
        plan: Plan | Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        prefix_cache: bool = True,
        **settings: Any,
    ) -> Job:
        """Checks every prompt and resolves the settings of `generate`, before anything is decoded."""
        requests, _ = as_requests(prompts)
        return prepare_job(
            self,
            requests,
            settings,
            samples=samples,
            plan=plan,
            batch_size=batch_size,
            prefix_cache=prefix_cache,
        )

    def score(
        self,
        contexts: Prompt | Sequence[Prompt],
        endings: Ending | Sequence[Ending],
        *,
        progress: bool = True,
        **chat: Any,
    ) -> Any:
        """Returns the target's `Score` of each ending after its context. A shared context is prefilled once.

        One context and one ending give one `Score`, and lists give a list. One context may go with a list of endings.

        Args:
            contexts: text, which is read as written; chat messages, whose ending is the assistant's turn; or token ids.
            endings: text or token ids.
            chat: `chat=True` puts a text context in the chat template, as `generate` does. `tools`,
                `chat_template_kwargs` and `continue_final_message` are as in `Request`.
        """
        texts = self.scored_texts(contexts, endings, **chat)
        scored = score_texts(
            self.target, texts, self.prefix_cache.most_bytes or memory.prefix_bytes(self.target)
        )
        quiet = not progress or len(texts) <= _QUIET_ENDINGS
        scores = [
            score
            for _, score in sorted(tqdm(scored, total=len(texts), unit="ending", disable=quiet))
        ]
        _, is_one_ending = as_endings(endings)
        _, is_one_context = as_prompts(contexts)
        return scores[0] if is_one_ending and is_one_context else scores

    def scored_texts(
        self,
        contexts: Prompt | Sequence[Prompt],
        endings: Ending | Sequence[Ending],
        *,
        name: str = "text",
        **chat: Any,
    ) -> list[tuple[list[int], int]]:
        """Returns the tokens that `score` would read for each ending, with the index at which the ending starts."""
        return scored_texts(self.resolver, contexts, endings, chat, name)

    @property
    def eos_ids(self) -> tuple[int, ...]:
        """The tokens that end an answer by default."""
        return self.resolver.eos_ids

    def describe(self) -> dict[str, Any]:
        """Returns the models' names, dtype and mesh, with digests that let a resumed run detect a change."""
        models = {"target": self.target, "draft": self.draft}
        names = {role: model and backbone(model).source.name for role, model in models.items()}
        mesh = placement_of(self.target).mesh
        placing = {
            "dtype": str(getattr(self.target, "dtype", None)),
            "mesh": mesh and dict(mesh.shape),
        }
        description: dict[str, Any] = names | placing
        if is_int8(self.target):
            description["int8_target"] = True
        return description | self._digests

    def encode(
        self, prompt: Prompt, *, name: str = "prompt", chat: bool = True, **template: Any
    ) -> list[int]:
        """Tokenises a prompt as `generate` would, and checks that the target can take it. Errors call it `name`.

        Args:
            chat, template: `chat`, `tools`, `chat_template_kwargs` and `continue_final_message`, as in `Request`.
        """
        chat_settings = {"chat": chat, **template}
        return self.resolver.encode(as_prompt(prompt), self.resolver.chat_of(chat_settings), name)

    @functools.cached_property
    def _digests(self) -> dict[str, str | None]:
        held = {"target": self.target, "draft": self.draft, "head": self.head}
        kinds = {"weights": weights_digest, "identity": model_identity}
        return {
            f"{role}_{kind}_sha256": None if model is None else digest(model)
            for kind, digest in kinds.items()
            for role, model in held.items()
        }
