"""What a request to `/v1/responses` may hold, and the chat completion that it stands for."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field

from mcsd_jax.serve.bodies import (
    MAX_TOOLS,
    ChatBody,
    CommonBody,
    Effort,
    Function,
    JsonSchema,
    Limit,
    Name,
    Strict,
    TemplateVariables,
    validated,
)
from mcsd_jax.serve.errors import NOTHING_IS_STORED, ApiError
from mcsd_jax.serve.response_input import Items, as_messages, qualified_name
from mcsd_jax.text.messages import paragraphs

_NEED_STORAGE = (
    "previous_response_id",
    "conversation",
    "prompt",
    "background",
    "context_management",
)
_LOGPROBS = "message.output_text.logprobs"


class FunctionTool(Function):
    type: Literal["function"]
    # These two are accepted and ignored. The model is shown every tool at once, and no template has a place for the
    # schema of a tool's result.
    defer_loading: bool = False
    output_schema: dict[str, Any] | None = None


class Namespace(Strict):
    """A group of functions, such as those of one MCP server."""

    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS)]


class NamedFunction(Strict):
    type: Literal["function"]
    name: str


class AllowedTools(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedFunction]


class PlainFormat(Strict):
    type: Literal["text", "json_object"]


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class Text(Strict):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(
        type="text"
    )
    # This is accepted and ignored, since only OpenAI's own models read the hint.
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(Strict):
    effort: Effort | None = None
    context: Literal["auto"] = "auto"
    # These two are accepted and ignored: the reply holds the thinking itself, so no summary is made.
    summary: str | None = None
    generate_summary: str | None = None


def _without_offline_search(tools: object) -> object:
    """Drops any `web_search` tool whose `external_web_access` is false, so that the request is not refused.

    OpenAI's Codex client offers that tool by default, and on this server it could find nothing.
    """

    def is_offline_search(tool: object) -> bool:
        return (
            isinstance(tool, dict)
            and tool.get("type") == "web_search"
            and tool.get("external_web_access") is False
        )

    return (
        [tool for tool in tools if not is_offline_search(tool)]
        if isinstance(tools, list)
        else tools
    )


def _choice_kind(choice: object) -> str:
    return str(choice.get("type")) if isinstance(choice, dict) else getattr(choice, "type", "mode")


AnyTool = Annotated[FunctionTool | Namespace, Field(discriminator="type")]
Tools = Annotated[
    list[AnyTool], Field(max_length=MAX_TOOLS), BeforeValidator(_without_offline_search)
]
ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], pydantic.Tag("mode")]
    | Annotated[NamedFunction, pydantic.Tag("function")]
    | Annotated[AllowedTools, pydantic.Tag("allowed_tools")],
    pydantic.Discriminator(_choice_kind),
]


class ResponseBody(CommonBody):
    input: Items = Field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    tools: Tools = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: TemplateVariables = Field(default_factory=dict)
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    top_logprobs: int = 0
    include: list[str] = Field(default_factory=list)
    # These are accepted and ignored, since they change no token of the answer. `max_tool_calls` bounds only the tools
    # that OpenAI runs itself.
    stream_options: dict[str, Any] | None = None
    client_metadata: dict[str, Any] | None = None
    max_tool_calls: int | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_stored_state(cls, given: object) -> object:
        for name in _NEED_STORAGE:
            if isinstance(given, dict) and given.get(name):
                raise ApiError(400, f"{name} is not supported: {NOTHING_IS_STORED}", param=name)
        return given

    def as_chat(self) -> ChatBody:
        """Returns the equivalent chat completion request, checked against that endpoint's limits."""
        if self.top_logprobs or _LOGPROBS in self.include:
            name = "top_logprobs" if self.top_logprobs else "include"
            raise ApiError(
                400, f"{name}: for log-probabilities, use /v1/chat/completions", param=name
            )
        shared = {name: getattr(self, name) for name in CommonBody.model_fields}
        translated = {
            "messages": as_messages(self._system_text(), self.input),
            "max_completion_tokens": self.max_output_tokens,
            "tools": [
                {"type": "function", "function": function} for function in self._offered_functions()
            ],
            "tool_choice": self._chat_tool_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self._chat_response_format(),
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return validated(ChatBody, shared | translated)

    def call_names(self) -> dict[str, dict[str, str]]:
        """Maps the model's name for each namespaced tool, such as "files.read", to its `namespace` and `name`."""
        return {
            qualified_name(group.name, tool.name): {"namespace": group.name, "name": tool.name}
            for group in self.tools
            if isinstance(group, Namespace)
            for tool in group.tools
        }

    def _system_text(self) -> str | None:
        """Returns the instructions, followed by the answer's schema if it has one."""
        if not isinstance(self.text.format, SchemaFormat):
            return self.instructions
        return paragraphs(self.instructions or "", self.text.format.as_instruction())

    def _offered_functions(self) -> list[Function]:
        functions = [function for tool in self.tools for function in _functions(tool)]
        if not isinstance(self.tool_choice, AllowedTools):
            return functions
        allowed = {tool.name for tool in self.tool_choice.tools}
        if unknown := allowed - {function.name for function in functions}:
            message = f"tool_choice allows {min(unknown)!r:.80}, which is not among the tools"
            raise ApiError(400, message, param="tool_choice")
        return [function for function in functions if function.name in allowed]

    def _chat_tool_choice(self) -> object:
        if isinstance(self.tool_choice, NamedFunction):
            return {
                "type": "function",
                "function": Function.model_construct(name=self.tool_choice.name),
            }
        return (
            self.tool_choice.mode
            if isinstance(self.tool_choice, AllowedTools)
            else self.tool_choice
        )

    def _chat_response_format(self) -> object:
        format = self.text.format
        return {
            "type": format.type,
            "json_schema": format if isinstance(format, SchemaFormat) else None,
        }


def _functions(tool: FunctionTool | Namespace) -> Iterator[Function]:
    """Yields a tool's functions, with those of a namespace renamed to "namespace.name".

    Chat templates have no namespaces, so a namespace's description is put before that of its first function.
    """
    if isinstance(tool, FunctionTool):
        yield tool
        return
    for index, function in enumerate(tool.tools):
        description = (
            function.description if index else paragraphs(tool.description, function.description)
        )
        yield function.model_copy(
            update={"name": qualified_name(tool.name, function.name), "description": description}
        )
