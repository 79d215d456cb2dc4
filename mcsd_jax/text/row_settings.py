"""The settings that a row of a prompt file gives its own prompt, under the names that `Pipeline.generate` uses."""

import decimal
import math
from collections.abc import Callable, Mapping
from typing import Any

from mcsd_jax.system.errors import InputError
from mcsd_jax.text.records import cell_value

# A reader returns a setting's value, or raises a `ValueError` that says what it expects.
Reader = Callable[[object], object]

_ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
}
# Tables spell an empty cell in these ways.
_NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "none", "null")
_REMEDY = "if the row's settings are only data, give --no-row-settings"

# These fields of an OpenAI request would change the answer in ways that we do not follow, except at these values.
_NEUTRAL = {"tool_choice": "auto", "functions": []}
_NEUTRAL_IN_BATCH = _NEUTRAL | {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "parallel_tool_calls": True,
    "suffix": "",
}
_HARMLESS_IN_BATCH = {
    "messages",
    "prompt",
    "model",
    "user",
    "metadata",
    "store",
    "stream",
    "stream_options",
}
_HARMLESS_IN_BATCH |= {
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "logprobs",
    "top_logprobs",
}


def _number(least: float, most: float) -> Reader:
    def read(value: object) -> float:
        # No such setting reaches 1,000, so a comma is a decimal point.
        number = _decimal(str(value).replace(",", "."))
        if number is None or not least <= number <= most:
            raise ValueError(f"a number from {least} to {most}")
        return float(number)

    return read


def _whole(least: int, most: int = 2**31 - 1) -> Callable[[object], int]:
    def read(value: object) -> int:
        number = _decimal(str(value))  # In a column that has gaps, pandas writes 64 as 64.0.
        # Where a point groups thousands, 1.000 is not 1.
        if (
            number is None
            or not least <= number <= most
            or number % 1
            or number.as_tuple().exponent == -3
        ):
            raise ValueError(f"a whole number from {least} to {most}, with no separator")
        return int(number)

    return read


def _decimal(text: str) -> decimal.Decimal | None:
    try:
        return number if (number := decimal.Decimal(text)).is_finite() else None
    except decimal.InvalidOperation:
        return None


def _stop(value: object) -> list[str]:
    listed = cell_value(value) if isinstance(value, str) else value
    strings = [value] if isinstance(value, str) and not isinstance(listed, list) else listed
    if not isinstance(strings, list) or not all(isinstance(each, str) and each for each in strings):
        raise ValueError("a string or a list of strings")
    return strings


def _object(value: object) -> dict[str, Any]:
    if not isinstance(value := cell_value(value) if isinstance(value, str) else value, dict):
        raise ValueError("a JSON object")
    return value


def _logit_bias(value: object) -> dict[int, float]:
    try:
        # A Parquet map is a list of pairs.
        pairs = dict(value) if isinstance(value, list) else _object(value)
        return {_whole(0)(token): float(bias) for token, bias in pairs.items()}
    except (ValueError, TypeError, OverflowError):
        raise ValueError('a JSON object from token ids to numbers, such as {"13": -5}') from None


def _tools(value: object) -> list[dict[str, Any]]:
    value = cell_value(value) if isinstance(value, str) else value
    if not isinstance(value, list) or not all(isinstance(tool, dict) for tool in value):
        raise ValueError("a JSON list of objects")
    return value


def schema_of(response_format: object) -> dict[str, Any] | None:
    """Returns the schema that OpenAI's `response_format` asks for, or None for free text."""
    match _object(response_format):
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            # An empty cell would set nothing, but an empty schema asks for JSON.
            return schema or {"anyOf": [{}]}
    raise ValueError("of the type text, json_object, or json_schema with a schema")


# The ranges are OpenAI's where it has any. They catch a column that means something else, such as 23.5 degrees.
_READERS: dict[str, Reader] = {
    "max_new_tokens": _whole(1),
    "min_new_tokens": _whole(0),
    "temperature": _number(0, 2),
    "top_k": lambda value: max(_whole(-1)(value), 0),  # A user of vLLM turns it off with -1.
    "top_p": _number(0, 1),
    "min_p": _number(0, 1),
    "repetition_penalty": _number(0, 10),
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "logit_bias": _logit_bias,
    "stop": _stop,
    "seed": _whole(0, 2**63 - 1),
    "tools": _tools,
    "chat_template_kwargs": _object,
    "response_format": schema_of,
}


def is_empty(value: object) -> bool:
    """Whether a cell holds nothing. pandas writes a gap as NaN."""
    return value in (None, "", [], {}) or (isinstance(value, float) and math.isnan(value))


def settings_of(cells: Mapping[str, object]) -> dict[str, Any]:
    """Returns the settings among a row's cells, each with its proper type. An empty cell sets nothing."""
    _require_neutral({name: cells.get(name) for name in _NEUTRAL})
    settings: dict[str, Any] = {}
    for column, cell in cells.items():
        name = column.replace("-", "_").replace(" ", "_")
        name = _ALIASES.get(name, name)
        if (
            name not in _READERS
            or is_empty(cell)
            or (name != "stop" and str(cell).strip().lower() in _NO_VALUE)
        ):
            continue
        try:
            value = _READERS[name](cell)
        except ValueError as error:
            raise InputError(f"{column} must be {error}, got {cell!r:.60}; {_REMEDY}") from None
        # A column that is called `schema` is only data.
        name = "schema" if name == "response_format" else name
        if not is_empty(value) and settings.setdefault(name, value) != value:
            raise InputError(
                f"{column} is {value}, but another column sets {name} to {settings[name]}"
            )
    return settings


def settings_of_request(url: object, body: Mapping[str, object]) -> dict[str, Any]:
    """Returns the settings in a line of an OpenAI batch file, and refuses any field that we would not follow."""
    if url is not None and not str(url).endswith("/completions"):
        raise InputError(
            f"only requests for /v1/chat/completions and /v1/completions are read, got {url!r:.60}"
        )
    _require_neutral(
        {
            name: body[name]
            for name in body
            if name not in {*_READERS, *_ALIASES, *_HARMLESS_IN_BATCH}
        }
    )
    return settings_of(body) | ({} if "messages" in body else {"chat": False})


def _require_neutral(fields: Mapping[str, object]) -> None:
    for name, value in fields.items():
        if not is_empty(value) and value != _NEUTRAL_IN_BATCH.get(name):
            raise InputError(
                f"{name} is {value!r:.60}, which would not be followed; remove it or, {_REMEDY}"
            )
