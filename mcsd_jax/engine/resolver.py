"""Checks a `Request`, fills in the checkpoint's defaults, and turns its prompt into tokens."""

import dataclasses
import functools
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mcsd_jax.core.arrays import whole_number
from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.sampling import FILTERS_OFF, Sampling
from mcsd_jax.decode.arguments import checked_eos_ids, checked_top_logprobs
from mcsd_jax.engine.defaults import Defaults
from mcsd_jax.engine.request import Request
from mcsd_jax.loading.end_tokens import end_tokens
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.models.families.wrappers import MEDIA
from mcsd_jax.models.protocol import Model, backbone
from mcsd_jax.system.errors import InputError, InputTypeError, PromptTooLongError
from mcsd_jax.system.hosts import agreed
from mcsd_jax.system.once import once
from mcsd_jax.text.call_grammar import enforcement
from mcsd_jax.text.chat import Chat, as_prompt
from mcsd_jax.text.grammars import Grammar, GrammarCompiler
from mcsd_jax.text.reply import ReplyFormat

_DEFAULT_NEW_TOKENS = 128


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    """A request's settings, checked and complete. Requests that were given the same values share one of these.

    Attributes:
        sampling, draft_sampling: each for a batch of one row.
        format: the markup of the answer's thinking and calls.
        min_constrained_tokens: `min_new_tokens` under a grammar. It yields where the grammar allows only an end.
        reported: the settings as results files and reports hold them.
    """

    chat: Chat
    max_new_tokens: int
    sampling: Sampling
    draft_sampling: Sampling
    stop: tuple[str, ...]
    eos_ids: tuple[int, ...]
    format: ReplyFormat
    grammar: Grammar | None
    min_constrained_tokens: int
    top_logprobs: int
    skip_special_tokens: bool
    prompt_cache_key: str | None
    reported: Mapping[str, Any]


class Task(NamedTuple):
    """A request that is ready to decode.

    Attributes:
        tokens: the prompt's ids.
        seed, key_number: its random key is the seed's key folded with this number, so that the answers of a call
            differ although they share a seed.
    """

    prompt: Prompt
    tokens: list[int]
    settings: Settings
    seed: int
    key_number: int = 0


def checked_seed(seed: int | None) -> int:
    """Returns `seed`, or for None a fresh seed on which all hosts agree."""
    return agreed(secrets.randbits(31)) if seed is None else whole_number(seed, "seed", least=0)


@dataclasses.dataclass(frozen=True, eq=False)
class Resolver:
    """Resolves the requests for one target."""

    target: Model
    tokenizer: Tokenizer

    @functools.cached_property
    def defaults(self) -> Defaults:
        return Defaults.of(backbone(self.target).source)

    @functools.cached_property
    def eos_ids(self) -> tuple[int, ...]:
        """The target's end tokens and the tokenizer's. A user's own model may not name those of the tokenizer."""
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
        settings = self.settings(request)
        return Task(
            prompt, self.encode(prompt, settings.chat), settings, checked_seed(request.seed)
        )

    def settings(self, request: Request, *, samples: int = 1) -> Settings:
        """Resolves all but the prompt and the seed. `samples` is how many answers the prompt is to get."""
        stop = _stop_strings(self.defaults.stop if request.stop is None else request.stop)
        chat = self.chat(request)
        format, constraint = enforcement(chat, request.given())
        if request.eos_ids is None:
            eos_ids = self._usual_ends(chat, format)
        else:
            eos_ids = checked_eos_ids(request.eos_ids, self.target).tolist()
        top_logprobs = checked_top_logprobs(request.top_logprobs, self.target)
        skip_special_tokens = request.skip_special_tokens is None or bool(
            request.skip_special_tokens
        )
        limit = _DEFAULT_NEW_TOKENS if request.max_new_tokens is None else request.max_new_tokens
        limit = min(whole_number(limit, "max_new_tokens", least=1), self.target.context_length)
        if not isinstance(request.draft_sampling, Sampling | None):
            raise InputTypeError(
                f"draft_sampling must be a mcsd.Sampling, got {request.draft_sampling!r:.80}"
            )
        if not isinstance(request.prompt_cache_key, str | None):
            raise InputTypeError(
                f"prompt_cache_key must be a string, got {request.prompt_cache_key!r:.80}"
            )
        sampling = self._sampling(request, samples).for_batch(1)
        draft_sampling = (request.draft_sampling or sampling).for_batch(1, "draft_sampling")

        grammar = self._grammars.compile(constraint, eos_ids)

        # These are reported only where they differ from the default.
        optional = {
            "stop": list(stop) or None,
            "eos_ids": None if request.eos_ids is None else list(eos_ids),
            "top_logprobs": top_logprobs or None,
            "skip_special_tokens": None if skip_special_tokens else False,
        }
        reported = {
            "max_new_tokens": limit,
            **sampling.as_json(0),
            **(grammar.given if grammar else {}),
        }
        sampling.check_fits(self.target.vocab_size)
        draft_sampling.check_fits(self.target.vocab_size, "draft_sampling")
        min_constrained_tokens = 0
        if grammar and sampling.min_new_tokens is not None:
            min_constrained_tokens = int(np.max(sampling.min_new_tokens))
            sampling = dataclasses.replace(sampling, min_new_tokens=None)
            draft_sampling = dataclasses.replace(draft_sampling, min_new_tokens=None)
        return Settings(
            chat=chat,
            max_new_tokens=limit,
            sampling=sampling,
            draft_sampling=draft_sampling,
            stop=stop,
            eos_ids=tuple(eos_ids),
            format=format,
            grammar=grammar,
            min_constrained_tokens=min_constrained_tokens,
            top_logprobs=top_logprobs,
            skip_special_tokens=skip_special_tokens,
            prompt_cache_key=request.prompt_cache_key,
            reported=reported
            | {name: value for name, value in optional.items() if value is not None},
        )

    def chat(self, request: Request) -> Chat:
        return Chat(
            self.tokenizer,
            use_template=request.chat is None or bool(request.chat),
            tools=None if request.tool_choice == "none" else request.tools,
            template_kwargs=request.chat_template_kwargs,
            continue_final_message=bool(request.continue_final_message),
        )

    def encode(self, prompt: Prompt, chat: Chat, name: str = "prompt") -> list[int]:
        """Returns the tokens that the target is given. If it cannot take them, the error calls the prompt by `name`."""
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
        """Returns the tokens that end the request's answer if it names none."""
        chat = self.chat(request)
        return self._usual_ends(chat, enforcement(chat, request.given())[0])

    def _usual_ends(self, chat: Chat, format: ReplyFormat) -> list[int]:
        """Returns `eos_ids`, and any token with which the model waits for a tool, since some checkpoints omit that."""
        waiting = chat.template.added_tokens.get(format.calls.end_token) if format.calls else None
        is_new = (
            waiting is not None and waiting < self.target.vocab_size and waiting not in self.eos_ids
        )
        return [*self.eos_ids, waiting] if is_new and waiting is not None else list(self.eos_ids)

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
            # Greedy decoding would ignore a filter, and would make all samples equal.
            filtered = any(np.any(given.get(name, off) != off) for name, off in FILTERS_OFF.items())
            if defaults.temperature == 0 and (samples > 1 or filtered):
                given["temperature"] = 1.0
        if isinstance(defaults.logit_bias, Mapping) and isinstance(request.logit_bias, Mapping):
            both = [*defaults.logit_bias.items(), *request.logit_bias.items()]
            # An id may be given as text.
            given["logit_bias"] = {str(token): value for token, value in both}
        return dataclasses.replace(defaults, **given)


def _stop_strings(stop: Any) -> tuple[str, ...]:
    is_list = isinstance(stop, Iterable) and not isinstance(stop, str)
    strings = tuple(stop) if is_list else () if stop is None else (stop,)
    if not all(isinstance(each, str) and each for each in strings):
        raise InputError(f"stop must be strings that are not empty, got {stop!r}")
    return strings
