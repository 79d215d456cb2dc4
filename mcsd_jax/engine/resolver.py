"""Checks a `Request`, fills in the checkpoint's defaults, and turns its prompt into tokens."""

import dataclasses
import functools
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from mcsd_jax.core.arrays import whole_number
from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.sampling import FILTERS_OFF, Sampling
from mcsd_jax.decode.arguments import checked_eos_ids, checked_top_logprobs
from mcsd_jax.engine.defaults import Defaults
from mcsd_jax.engine.task import Task
from mcsd_jax.loading.end_tokens import end_tokens
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.models.families.wrappers import MEDIA
from mcsd_jax.models.protocol import Model, backbone
from mcsd_jax.system.errors import InputError, InputTypeError, PromptTooLongError
from mcsd_jax.system.hosts import agreed
from mcsd_jax.system.once import once
from mcsd_jax.text.call_grammar import enforcement
from mcsd_jax.text.chat import Chat, as_prompt
from mcsd_jax.text.grammars import GrammarCompiler
from mcsd_jax.text.reply import ReplyFormat
from mcsd_jax.text.request import SETTINGS, Group, Request


def checked_seed(seed: int | None) -> int:
    """Returns `seed`, or for None a fresh seed on which all hosts agree."""
    return agreed(secrets.randbits(31)) if seed is None else whole_number(seed, "seed", least=0)


@dataclasses.dataclass(frozen=True, eq=False)
class Resolver:
    """Turns each `Request` for one target model into a `Task`."""

    target: Model
    tokenizer: Tokenizer

    @functools.cached_property
    def defaults(self) -> Defaults:
        return Defaults.of(backbone(self.target).source)

    @functools.cached_property
    def eos_ids(self) -> tuple[int, ...]:
        """The end tokens of both the target and the tokenizer, since a user's own model may lack the tokenizer's."""
        named = (*self.target.eos_ids, *end_tokens(self.tokenizer))
        return tuple(
            dict.fromkeys(int(token) for token in named if 0 <= token < self.target.vocab_size)
        )

    @once
    def _grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer, self.target.vocab_size, self.eos_ids)

    def task(self, request: Request) -> Task:
        if not isinstance(request, Request):
            raise InputTypeError(f"expected a mcsd.Request, got {request!r:.80}")
        prompt = as_prompt(request.prompt)
        task = self.task_without_prompt(request)
        tokens = self.encode(prompt, task.chat)
        return task._replace(prompt=prompt, tokens=tokens, seed=checked_seed(request.seed))

    def task_without_prompt(self, request: Request, *, samples: int = 1) -> Task:
        """Resolves a request's settings, which many prompts may share. The caller fills in the prompt and the seed.

        Args:
            samples: how many answers each prompt is to get.
        """
        stop = self.defaults.stop if request.stop is None else request.stop
        request = dataclasses.replace(request, prompt="", stop=stop).completed()
        assert request.max_new_tokens is not None
        max_new_tokens = min(request.max_new_tokens, self.target.context_length)
        top_logprobs = checked_top_logprobs(request.top_logprobs, self.target)

        chat = self.chat(request)
        format, constraint = enforcement(chat, request.given())
        if request.eos_ids is None:
            eos_ids = self._usual_ends(chat, format)
        else:
            eos_ids = checked_eos_ids(request.eos_ids, self.target).tolist()
            request = dataclasses.replace(request, eos_ids=eos_ids)
        # An empty list of stop strings becomes None, so that both give the same settings in a results file.
        request = dataclasses.replace(request, stop=request.stop or None)

        sampling = self._sampling(request, samples).for_batch(1)
        draft_sampling = _draft_sampling(request, sampling)
        grammar = self._grammars.compile(constraint, eos_ids)
        sampling.check_fits(self.target.vocab_size)
        draft_sampling.check_fits(self.target.vocab_size, "draft_sampling")

        reported = {"max_new_tokens": max_new_tokens, **sampling.as_json(0)}
        if grammar:
            reported |= grammar.given
        for name, value in request.recorded().items():
            reported.setdefault(name, value)

        # `min_new_tokens` normally bans the end token, but a grammar may allow no other token. So with a grammar, the
        # minimum moves from the sampling settings to the grammar, which can tell.
        min_constrained_tokens = 0
        if grammar and sampling.min_new_tokens is not None:
            min_constrained_tokens = int(np.max(sampling.min_new_tokens))
            sampling = dataclasses.replace(sampling, min_new_tokens=None)
            draft_sampling = dataclasses.replace(draft_sampling, min_new_tokens=None)
        return Task(
            request=request,
            prompt="",
            tokens=[],
            seed=0,
            key_number=0,
            chat=chat,
            max_new_tokens=max_new_tokens,
            sampling=sampling,
            draft_sampling=draft_sampling,
            stop=tuple(request.stop or ()),
            eos_ids=tuple(eos_ids),
            format=format,
            grammar=grammar,
            min_constrained_tokens=min_constrained_tokens,
            top_logprobs=top_logprobs,
            reported=reported,
        )

    def chat(self, request: Request) -> Chat:
        return Chat(
            self.tokenizer,
            use_template=request.chat is None or bool(request.chat),
            tools=None if request.tool_choice == "none" else request.tools,
            template_kwargs=request.chat_template_kwargs,
            continue_final_message=bool(request.continue_final_message),
        )

    def chat_of(self, settings: Mapping[str, Any]) -> Chat:
        """Returns the `Chat` for these keyword arguments. Raises if one is not a setting of the chat template."""
        for name in sorted(settings):
            if name not in SETTINGS or SETTINGS[name].group is not Group.CHAT:
                raise InputTypeError(f"there is no setting {name!r} for a chat")
        return self.chat(Request("", **settings))

    def encode(self, prompt: Prompt, chat: Chat, name: str = "prompt") -> list[int]:
        """Tokenises a prompt, and checks that the target can take it. Errors refer to the prompt as `name`."""
        try:
            tokens = chat.encode(prompt)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        return self.checked_tokens(tokens, name)

    def checked_tokens(self, tokens: list[int], name: str) -> list[int]:
        sizes = f"{name} has {len(tokens)} tokens, and the model's context holds 1 to {self.target.context_length}"
        if not tokens:
            raise InputError(f"{sizes}; give it some text")
        if len(tokens) > self.target.context_length:
            raise PromptTooLongError(f"{sizes}; the prompt is too long, so shorten it")
        if outside := [token for token in tokens if not 0 <= token < self.target.vocab_size]:
            raise InputError(
                f"{name} has token id {outside[0]}, but the model's ids are 0 to {self.target.vocab_size - 1}; "
                "use the model's own tokenizer, and no padding"
            )
        if media := set(backbone(self.target).source.config.get(MEDIA, ())).intersection(tokens):
            raise InputError(
                f"{name} has token id {min(media)}, which stands for an image, a video or a sound; "
                "only the text model is loaded, so leave it out"
            )
        return tokens

    def usual_ends(self, request: Request) -> list[int]:
        """Returns the end tokens that the request gets if it gives no `eos_ids` of its own."""
        chat = self.chat(request)
        return self._usual_ends(chat, enforcement(chat, request.given())[0])

    def _usual_ends(self, chat: Chat, format: ReplyFormat) -> list[int]:
        """Returns `eos_ids`, plus the token that ends a tool call's turn, which some checkpoints do not list."""
        ends = list(self.eos_ids)
        if format.calls:
            token = chat.template.added_tokens.get(format.calls.end_token)
            if token is not None and token < self.target.vocab_size and token not in ends:
                ends.append(token)
        return ends

    def _sampling(self, request: Request, samples: int) -> Sampling:
        """Returns the checkpoint's sampling settings, with those of the request on top."""
        defaults = self.defaults.sampling
        given = {name: value for name, value in request.given().items() if name in vars(defaults)}
        if "temperature" not in given:
            if named := [f"{key}={value!r:.40}" for key, value in self.defaults.unapplied.items()]:
                raise InputError(
                    f"{backbone(self.target).source.name} asks for {', '.join(named)}, which is not implemented; "
                    "name a temperature of your own to decode without it, such as 0 for greedy decoding"
                )
            # Greedy decoding would ignore a filter such as `top_p`, and would make all samples equal. So asking for
            # either changes a greedy default to temperature 1.
            filtered = any(np.any(given.get(name, off) != off) for name, off in FILTERS_OFF.items())
            if defaults.temperature == 0 and (samples > 1 or filtered):
                given["temperature"] = 1.0
        if isinstance(defaults.logit_bias, Mapping) and isinstance(request.logit_bias, Mapping):
            both = [*defaults.logit_bias.items(), *request.logit_bias.items()]
            # An id may be given as 13 or "13". All become strings, so that the request's entry replaces the
            # checkpoint's.
            given["logit_bias"] = {str(token): value for token, value in both}
        return dataclasses.replace(defaults, **given)


def _draft_sampling(request: Request, sampling: Sampling) -> Sampling:
    """Returns the drafter's sampling settings, which are the target's unless the request names others."""
    if not isinstance(request.draft_sampling, Sampling | None):
        raise InputTypeError(
            f"draft_sampling must be a mcsd.Sampling, got {request.draft_sampling!r:.80}"
        )
    return (request.draft_sampling or sampling).for_batch(1, "draft_sampling")
