"""What a request's body may hold. A field that is not named here is refused, since it might change the answer."""

import json
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import from_json

from mcsd_jax.serve.errors import ApiError

MOST_BODY_BYTES = 4 << 20
MOST_ANSWERS = 128  # This bounds a request's prompts times its `n`.
MOST_MESSAGES = 4096
MOST_TOOLS = 128
MOST_TOP_LOGPROBS = 20
MOST_END_TOKENS = 16  # More would make the engine compile again.
_MOST_CONSTRAINT_CHARACTERS = 64 << 10
_MOST_TOOLS_CHARACTERS = 256 << 10

# These change no token of the answer.
_IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "include_obfuscation",
}
_IGNORED |= {"prompt_cache_options", "prompt_cache_retention", "cache_control"}


def _within(most: int) -> AfterValidator:
    def check(value: object) -> object:
        if len(json.dumps(value, default=vars)) > most:
            raise ValueError(f"the limit is {most} characters of JSON")
        return value

    return AfterValidator(check)


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: object) -> object:
    return (
        [value]
        if isinstance(value, list) and value and isinstance(value[0], int)
        else _as_list(value)
    )


Schema = Annotated[dict[str, Any], _within(_MOST_CONSTRAINT_CHARACTERS)]
Source = Annotated[str, Field(max_length=_MOST_CONSTRAINT_CHARACTERS)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Limit = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Biases = dict[
    Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
]
Stops = Annotated[
    list[Annotated[str, Field(max_length=256)]], Field(max_length=16), BeforeValidator(_as_list)
]
Prompts = Annotated[
    list[str | list[int]],
    Field(min_length=1, max_length=MOST_ANSWERS),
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


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class CommonBody(Strict):
    """The fields that completions and responses share."""

    model: str | None = None
    seed: int | None = None
    stop: Stops | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: float | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[Biases, Field(max_length=300)] | None = None
    min_tokens: Count | None = None
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[Count], Field(max_length=MOST_END_TOKENS)] = []
    skip_special_tokens: bool | None = None
    regex: Source | None = None
    grammar: Source | None = None
    choices: Annotated[list[str], _within(_MOST_CONSTRAINT_CHARACTERS)] | None = None
    stream: bool = False
    prompt_cache_key: Annotated[str, Field(max_length=1024)] | None = None


class Body(CommonBody):
    """The fields that chat and text completions share."""

    n: Annotated[int, Field(ge=1, le=MOST_ANSWERS)] = 1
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
    """A message, as far as a template may see it. `Chat` reads its parts and its calls.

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
    # To drop one of these would change the chat, so they have to be absent.
    audio: None = None
    images: Annotated[list[Any], Field(max_length=0)] | None = None
    function_call: None = None


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS), _within(_MOST_TOOLS_CHARACTERS)] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateVariables = {}
    continue_final_message: bool = False
    modalities: list[Literal["text"]] = []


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
        cause = (
            "this field is not supported" if first["type"] == "extra_forbidden" else first["msg"]
        )
        raise ApiError(400, f"{place or 'the body'}: {cause}", param=place or None) from None
