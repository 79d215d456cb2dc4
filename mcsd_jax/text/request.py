"""A prompt, with every setting that shapes its answer.

Each setting is declared once, as a field of `Request`. Its flag, its column in prompt files, its field in the server,
its check and its entry in results files all follow from that declaration. This file imports no JAX, so that the
commands' `--help` answers at once.
"""

# Ruff cannot see that the helpers here return a `dataclasses.field`, and not a shared default.
# ruff: noqa: RUF009

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.ranges import SAMPLING_RANGES, Range
from mcsd_jax.text.setting_types import (
    Json,
    JsonList,
    Number,
    SettingType,
    Switch,
    Text,
    Texts,
    TokenNumbers,
)

if TYPE_CHECKING:
    from mcsd_jax.core.processors import Processor
    from mcsd_jax.core.sampling import Sampling


class Group(enum.Enum):
    """The kind of a `Request` setting. Each command picks its flags by these groups.

    The settings of `SAMPLING`, `CONSTRAINT` and `CHAT` are passed to `Sampling`, the grammar compiler and `Chat`, which
    validate them. A results file records the values that those resolve, and not the raw ones.
    """

    ANSWER = enum.auto()  # `mcsd generate` and `mcsd chat` have these flags.
    # Every command that answers prompts has these flags, including those for benchmarks and training.
    COMMON = enum.auto()
    OUTPUT = enum.auto()  # These say what an answer holds, and only `mcsd generate` has them.
    SAMPLING = enum.auto()
    CONSTRAINT = enum.auto()
    CHAT = enum.auto()

    @property
    def is_handed_on(self) -> bool:
        return self in (Group.SAMPLING, Group.CONSTRAINT, Group.CHAT)


@dataclasses.dataclass(frozen=True)
class Setting:
    """The declaration of one field of `Request`: its type, and its flag, prompt-file column and server field.

    Attributes:
        help: the text that `--help` shows for the setting's flag.
        default: the value that is used if nobody gave one.
        other_names: what else a column or a field of the server may call the setting.
        flag: the flag's spelling, if it is not the setting's name with dashes.
        has_flag, has_column, has_server_field: false keeps the setting out of the commands, prompt files or the server.
        is_recorded: whether a results file holds the setting, so that a resumed run refuses another value. It is
            written only where it differs from `default`, so files from before the setting existed still resume.
    """

    type: SettingType
    help: str = ""
    _: dataclasses.KW_ONLY
    group: Group = Group.ANSWER
    default: object = None
    other_names: tuple[str, ...] = ()
    flag: str | None = None
    has_flag: bool = True
    has_column: bool = True
    has_server_field: bool = True
    is_recorded: bool = True

    def field(self) -> Any:
        """Returns the dataclass field for this setting. Its value is None until somebody gives one."""
        return dataclasses.field(default=None, metadata={"setting": self})


def _sampling_number(name: str, help: str, plausible: Range | None = None) -> Any:
    return Setting(Number(SAMPLING_RANGES[name], plausible), help, group=Group.SAMPLING).field()


def _constraint(type: SettingType, help: str, *, has_server_field: bool = True) -> Any:
    # `has_column` is false because in a data set, a column named `choices` or `schema` is part of the question.
    return Setting(
        type, help, group=Group.CONSTRAINT, has_column=False, has_server_field=has_server_field
    ).field()


def _python_only(group: Group, *, is_recorded: bool = False) -> Any:
    return Setting(
        SettingType(),
        group=group,
        has_flag=False,
        has_column=False,
        has_server_field=False,
        is_recorded=is_recorded,
    ).field()


@dataclasses.dataclass(frozen=True)
class Request:
    """One prompt and its settings. How to speculate is set elsewhere, by a `Plan` for the whole call or engine.

    A setting left as None is taken from the keyword arguments of the call, such as `generate`, then from the
    checkpoint's `generation_config.json`, and then from the default that is named here.

    Attributes:
        prompt: a string, a list of chat messages, or token ids.
        max_new_tokens: the most tokens in the answer; 128 by default.
        temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, logit_bias,
        min_new_tokens, processor: as in `Sampling`. Decoding is greedy unless the checkpoint says `do_sample`, or a
            temperature or a filter is named.
        draft_sampling: the drafter's settings, if they are to differ from the target's. They change only the speed.
        seed: fixes the sampled tokens, within one release. By default a fresh seed is drawn.
        stop: strings that end the answer, and are left out of it. They are sought only in the content, not in thinking
            or tool calls, unless they contain a special token or a tag such as `</think>`.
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
    # `has_server_field=False` does not always hide a setting from the server. OpenAI's endpoints name some, such as
    # this one, each in their own way, and `serve/translator.py` maps those.
    max_new_tokens: int | None = Setting(
        Number(Range(1, is_whole=True)),
        "the most tokens in an answer",
        group=Group.COMMON,
        default=128,
        other_names=("max_tokens", "max_completion_tokens"),
        has_server_field=False,
    ).field()
    temperature: float | None = _sampling_number("temperature", "0 is greedy", Range(0, 2))
    top_k: int | None = Setting(
        Number(SAMPLING_RANGES["top_k"], minus_one_is_zero=True),
        "keep the N likeliest tokens; 0 keeps all",
        group=Group.SAMPLING,
    ).field()
    top_p: float | None = _sampling_number("top_p", "keep this much probability; 1 keeps all")
    min_p: float | None = _sampling_number("min_p", "drop tokens under this share of the likeliest")
    repetition_penalty: float | None = _sampling_number(
        "repetition_penalty", "as in transformers; 1 is off", Range(0, 10)
    )
    presence_penalty: float | None = _sampling_number(
        "presence_penalty", "taken once from the logit of each token in the answer", Range(-2, 2)
    )
    frequency_penalty: float | None = _sampling_number(
        "frequency_penalty",
        "taken from a token's logit for each time it is in the answer",
        Range(-2, 2),
    )
    logit_bias: Mapping[int, float] | None = Setting(
        TokenNumbers(), "by token id, such as '{\"13\": -5}'", group=Group.SAMPLING
    ).field()
    min_new_tokens: int | None = Setting(
        Number(SAMPLING_RANGES["min_new_tokens"]),
        "hold back the end token for this long",
        group=Group.SAMPLING,
        other_names=("min_tokens",),
    ).field()
    processor: "Processor | None" = _python_only(Group.SAMPLING)
    draft_sampling: "Sampling | None" = _python_only(Group.ANSWER)
    # `is_recorded` is false because a results file stores the seed in a field of its own.
    seed: int | None = Setting(
        Number(Range(0, is_whole=True)),
        "fixes the sampled tokens",
        group=Group.COMMON,
        is_recorded=False,
    ).field()
    stop: str | Sequence[str] | None = Setting(
        Texts(), r"end an answer before any of these; in bash, a new line is $'\n'"
    ).field()
    eos_ids: Sequence[int] | None = _python_only(Group.ANSWER, is_recorded=True)
    schema: Mapping[str, Any] | type | None = _constraint(
        Json(), "a JSON schema, or its file", has_server_field=False
    )
    regex: str | None = _constraint(Text(), "a regular expression that the whole answer matches")
    choices: Sequence[str] | None = _constraint(Texts(), "the answer is one of these")
    grammar: str | None = _constraint(Text(flag_names_file=True), "a grammar in llguidance's Lark")
    top_logprobs: int | None = Setting(
        Number(Range(0, is_whole=True)),
        "in JSON, also the N likeliest tokens in each token's place",
        group=Group.OUTPUT,
        default=0,
        has_column=False,
        has_server_field=False,
    ).field()
    skip_special_tokens: bool | None = Setting(
        Switch(),
        "leave special tokens in the text",
        group=Group.OUTPUT,
        default=True,
        flag="--keep-special-tokens",
        has_column=False,
    ).field()
    chat: bool | None = Setting(
        Switch(),
        "do not apply the chat template",
        group=Group.CHAT,
        default=True,
        has_column=False,
        has_server_field=False,
    ).field()
    tools: Sequence[Mapping[str, Any] | Callable[..., object]] | None = Setting(
        JsonList(),
        "schemas for the chat template, or their file",
        group=Group.CHAT,
        has_server_field=False,
    ).field()
    chat_template_kwargs: Mapping[str, Any] | None = Setting(
        Json(),
        "such as '{\"enable_thinking\": false}'",
        group=Group.CHAT,
        has_server_field=False,
    ).field()
    continue_final_message: bool | None = Setting(
        Switch(),
        "go on with a chat's last message",
        group=Group.CHAT,
        has_column=False,
        has_server_field=False,
    ).field()
    tool_choice: str | Mapping[str, Any] | None = _python_only(Group.CONSTRAINT)
    parallel_tool_calls: bool | None = _python_only(Group.CONSTRAINT)
    prompt_cache_key: str | None = Setting(
        Text(), has_flag=False, has_column=False, is_recorded=False
    ).field()

    def given(self) -> dict[str, Any]:
        """Returns the settings that are not None, by name."""
        values = {name: getattr(self, name) for name in SETTINGS}
        return {name: value for name, value in values.items() if value is not None}

    def completed(self) -> "Request":
        """Returns a copy whose settings are checked against their types and ranges, with their defaults filled in."""
        values: dict[str, Any] = {}
        for name, setting in SETTINGS.items():
            value = getattr(self, name)
            if value is None:
                values[name] = setting.default
            elif not setting.group.is_handed_on:
                values[name] = setting.type.checked(value, name)
        return dataclasses.replace(self, **values)

    def recorded(self) -> dict[str, Any]:
        """Returns the settings to write to a results file: those that differ from their default.

        Sampling, constraint and chat settings are left out here, since they are recorded in their resolved form.
        """
        return {
            name: value
            for name, value in self.given().items()
            if SETTINGS[name].is_recorded
            and not SETTINGS[name].group.is_handed_on
            and value != SETTINGS[name].default
        }


SETTINGS: dict[str, Setting] = {
    field.name: field.metadata["setting"] for field in dataclasses.fields(Request) if field.kw_only
}
