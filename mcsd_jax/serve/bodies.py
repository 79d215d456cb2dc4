"""What a request's body may hold. A field that is not named here is refused, since it might change the answer."""

import json
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import from_json

from mcsd_jax.serve.errors import ApiError
from mcsd_jax.text.messages import paragraphs
from mcsd_jax.text.notations import to_json
from mcsd_jax.text.request import SETTINGS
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

MAX_BODY_BYTES = 4 << 20
MAX_ANSWERS = 128  # This bounds a request's prompts times its `n`.
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20
MAX_END_TOKENS = 16  # More would make the engine compile again.
_MAX_CONSTRAINT_CHARACTERS = 64 << 10
_MAX_TOOLS_CHARACTERS = 256 << 10

# These fields are accepted and ignored, since they change no token of the answer.
_IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "include_obfuscation",
    "prompt_cache_options",
    "prompt_cache_retention",
    "cache_control",
}


def _within(max_characters: int) -> AfterValidator:
    def check(value: object) -> object:
        if len(json.dumps(value, default=vars)) > max_characters:
            raise ValueError(f"the limit is {max_characters} characters of JSON")
        return value

    return AfterValidator(check)


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _without_empty(strings: list[str]) -> list[str]:
    return [each for each in strings if each]


def _as_prompts(value: object) -> object:
    return (
        [value]
        if isinstance(value, list) and value and isinstance(value[0], int)
        else _as_list(value)
    )


Schema = Annotated[dict[str, Any], _within(_MAX_CONSTRAINT_CHARACTERS)]
Source = Annotated[str, Field(max_length=_MAX_CONSTRAINT_CHARACTERS)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Limit = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Biases = Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=300)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(max_length=16),
    BeforeValidator(_as_list),
    AfterValidator(_without_empty),
]
Prompts = Annotated[
    list[str | list[int]],
    Field(min_length=1, max_length=MAX_ANSWERS),
    BeforeValidator(_as_prompts),
]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]
Effort = Annotated[str, Field(max_length=16)]
TemplateVariables = Annotated[dict[str, bool | int | str], _within(4096)]


class Strict(pydantic.BaseModel):
    """An object that refuses unknown fields, unless they are null or known to change nothing."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if value is not None and name not in _IGNORED
        }


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Strict):
    schema_: Schema = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # A schema is always enforced.

    def as_instruction(self) -> str:
        """Returns an instruction that shows the model this schema, since agent libraries do not put it in the prompt.

        A model that is not told of the schema wants to answer in prose. The grammar forbids that, so it may call its
        tools without end.
        """
        request = f"Write your final answer as one JSON value that follows this schema:\n{to_json(self.schema_)}"
        return paragraphs(request, self.description)


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


# These settings have other types over HTTP than in the Python API. Sizes are limited, since clients are untrusted.
_SERVER_TYPES: dict[str, object] = {
    "stop": Stops,
    "prompt_cache_key": Annotated[str, Field(max_length=1024)],
    # OpenAI's clients may send a negative seed, so it is wrapped to an unsigned one.
    "seed": Annotated[int, AfterValidator(lambda seed: seed % 2**64)],
}
_SERVED_SETTINGS = {name: setting for name, setting in SETTINGS.items() if setting.has_server_field}


def _in_range(number: Number) -> AfterValidator:
    def check(value: float) -> float:
        try:
            return number.within_range(value)
        except ValueError as expected:
            raise ValueError(f"it must be {expected}, got {value!r:.40}") from None

    return AfterValidator(check)


def _field_type(type: SettingType) -> object:
    """Returns the pydantic type that checks a setting of this type."""
    match type:
        case Number() if type.range.is_whole:
            return Annotated[int, _in_range(type)]
        case Number():
            return Annotated[float, _in_range(type)]
        case Switch():
            return bool
        case Text():
            return Source
        case Texts():
            return Annotated[list[str], _within(_MAX_CONSTRAINT_CHARACTERS)]
        case TokenNumbers():
            return Biases
        case JsonList():
            return Annotated[list[dict[str, Any]], _within(_MAX_CONSTRAINT_CHARACTERS)]
        case Json():
            return Schema
    raise TypeError(f"JSON cannot express {type}; declare the setting with has_server_field=False")


def _setting_fields() -> dict[str, Any]:
    """Returns a pydantic field for each setting of `Request` that every endpoint takes in the same way."""
    fields = {}
    for name, setting in _SERVED_SETTINGS.items():
        type: Any = _SERVER_TYPES.get(name) or _field_type(setting.type)
        names = pydantic.AliasChoices(name, *setting.other_names)
        fields[name] = type | None, Field(None, validation_alias=names)
    return fields


if TYPE_CHECKING:  # A type checker cannot follow a base class that is made at run time.
    _SettingFields = Strict
else:
    _SettingFields = pydantic.create_model("_SettingFields", __base__=Strict, **_setting_fields())


class CommonBody(_SettingFields):
    """The body fields that every endpoint takes: the settings of a `Request`, and those named here."""

    model: str | None = None
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[Count], Field(max_length=MAX_END_TOKENS)] = Field(
        default_factory=list
    )
    stream: bool = False

    def settings(self) -> dict[str, Any]:
        """Returns the body's settings as keyword arguments for `Request`. One that was left out is None."""
        settings = {name: getattr(self, name) for name in _SERVED_SETTINGS}
        for name, setting in _SERVED_SETTINGS.items():
            if isinstance(setting.type, TokenNumbers) and settings[name] is not None:
                # JSON's keys are always strings, so the token ids are converted back to integers.
                settings[name] = {int(id): value for id, value in settings[name].items()} or None
        return settings


class Body(CommonBody):
    """The fields that chat and text completions share."""

    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] = 1
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


class TextBody(Body):
    prompt: Prompts
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class Function(Strict):
    name: Name
    description: str = ""
    parameters: Schema | None = None
    strict: bool = False


class Tool(Strict):
    type: Literal["function"]
    function: Function


class Message(pydantic.BaseModel):
    """The fields of a chat message that may reach the chat template. `Chat` parses its content and tool calls.

    Clients send messages back with notes of their own, such as an `id`, which are dropped as OpenAI and vLLM drop them.
    """

    model_config = pydantic.ConfigDict(strict=True)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Any] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    # We do not implement these fields, and ignoring one would change the chat. So a message that has one is refused.
    audio: None = None
    images: Annotated[list[Any], Field(max_length=0)] | None = None
    function_call: None = None


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS), _within(_MAX_TOOLS_CHARACTERS)] = (
        Field(default_factory=list)
    )
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateVariables = Field(default_factory=dict)
    continue_final_message: bool = False
    modalities: list[Literal["text"]] = Field(default_factory=list)

    def prompt_messages(self) -> list[dict[str, Any]]:
        """Returns the messages for the chat template.

        If the request has both tools and a JSON schema, the schema is appended to the system message.
        """
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        schema = self.response_format.json_schema if self.response_format else None
        if schema is None or not self.tools:
            return messages
        instruction = schema.as_instruction()
        first, *rest = messages
        if first["role"] not in ("system", "developer"):
            return [{"role": "system", "content": instruction}, *messages]
        instructions = paragraphs(first.get("content", ""))
        if instruction in instructions:  # A request to /v1/responses shows its schema already.
            return messages
        return [first | {"content": paragraphs(instructions, instruction)}, *rest]


AnyBody = TypeVar("AnyBody", bound=CommonBody)


def parse_body(kind: type[AnyBody], data: bytes) -> AnyBody:
    try:
        fields = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    return validated(kind, fields)


def validated(kind: type[AnyBody], fields: object) -> AnyBody:
    """Returns the body with these fields, or raises an error that names the first bad one."""
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"]))[:200]
        cause = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            cause = "this field is not supported"
        raise ApiError(400, f"{place or 'the body'}: {cause}", param=place or None) from None
