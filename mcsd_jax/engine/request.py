"""A prompt, with every setting that shapes its answer."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mcsd_jax.core.processors import Processor
from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.sampling import Sampling


@dataclasses.dataclass(frozen=True)
class Request:
    """One prompt and its settings. How to speculate is not among them: a `Plan` belongs to the call or the engine.

    A setting left as None is taken from the call, then from the checkpoint's `generation_config.json`, and then from
    the default that is named here.

    Attributes:
        prompt: a string, a list of chat messages, or token ids.
        max_new_tokens: the most tokens in the answer; 128 by default.
        temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, logit_bias,
        min_new_tokens, processor: as in `Sampling`. Decoding is greedy unless the checkpoint says `do_sample`, or a
            temperature or a filter is named.
        draft_sampling: the drafter's settings, if they are to differ from the target's. They change only the speed.
        seed: fixes the sampled tokens, within one release. By default a fresh seed is drawn.
        stop: strings before which the content ends. One with a special token or a marker applies to the whole text.
        eos_ids: the tokens that end the answer; by default `pipe.eos_ids`.
        schema, regex, choices, grammar: at most one constraint on the answer's text. They take a JSON schema or a
            pydantic model, a regular expression, a list of strings, and a grammar in llguidance's Lark.
        top_logprobs: how many of the likeliest tokens to report in the place of each new token.
        skip_special_tokens: false keeps special tokens in the text, the end token included.
        chat: false leaves out the tokenizer's chat template.
        tools, chat_template_kwargs, continue_final_message: as for the tokenizer's `apply_chat_template`.
        tool_choice, parallel_tool_calls: as in OpenAI's API. By default the model may make any number of calls.
        prompt_cache_key: requests share cached prefixes only if they have the same key, or both have none.
    """

    prompt: Prompt
    _: dataclasses.KW_ONLY
    max_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    min_new_tokens: int | None = None
    processor: Processor | None = None
    draft_sampling: Sampling | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    eos_ids: Sequence[int] | None = None
    schema: Mapping[str, Any] | type | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None
    top_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    chat: bool | None = None
    tools: Sequence[Mapping[str, Any] | Callable[..., object]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    prompt_cache_key: str | None = None

    def given(self) -> dict[str, Any]:
        """Returns the settings that are not None, by name."""
        return {name: value for name in SETTINGS if (value := getattr(self, name)) is not None}


SETTINGS = tuple(field.name for field in dataclasses.fields(Request) if field.kw_only)
