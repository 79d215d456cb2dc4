"""The settings that a row of a prompt file gives its own prompt, under the names that `Pipeline.generate` uses."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from mcsd_jax.system.errors import InputError
from mcsd_jax.text.request import SETTINGS
from mcsd_jax.text.setting_types import Text, Texts, json_object

# Tables spell an empty cell in these ways.
_NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "none", "null")
_REMEDY = "if the row's settings are only data, give --no-row-settings"

# We do not implement these fields of an OpenAI request, so each is accepted only at the value that has no effect.
_NEUTRAL = {"tool_choice": "auto", "functions": []}
_NEUTRAL_IN_BATCH = _NEUTRAL | {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "parallel_tool_calls": True,
    "suffix": "",
}
# These fields of an OpenAI request do not change which tokens are chosen.
_HARMLESS_IN_BATCH = {
    "messages",
    "prompt",
    "model",
    "user",
    "metadata",
    "store",
    "stream",
    "stream_options",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "logprobs",
    "top_logprobs",
}


def schema_of(response_format: object) -> dict[str, Any] | None:
    """Returns the schema that OpenAI's `response_format` asks for, or None for free text."""
    match json_object(response_format):
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            # An empty schema means any JSON. It is rewritten, since `{}` would be taken for an empty cell and ignored.
            return schema or {"anyOf": [{}]}
    raise ValueError("of the type text, json_object, or json_schema with a schema")


def _columns() -> dict[str, tuple[str, Callable[[object], object]]]:
    """Returns, for each column name, the setting that it gives and the function that reads its cells."""
    columns: dict[str, tuple[str, Callable[[object], object]]] = {
        "response_format": ("schema", schema_of)
    }
    for name, setting in SETTINGS.items():
        if setting.has_column:
            for column in (name, *setting.other_names):
                columns[column] = name, setting.type.from_cell
    return columns


_COLUMNS = _columns()


def is_empty(value: object) -> bool:
    """Whether a cell holds nothing. pandas writes a gap as NaN."""
    return value in (None, "", [], {}) or (isinstance(value, float) and math.isnan(value))


def settings_of(cells: Mapping[str, object]) -> dict[str, Any]:
    """Returns the settings among a row's cells, each with its proper type. An empty cell sets nothing."""
    _require_neutral({name: cells.get(name) for name in _NEUTRAL})
    settings: dict[str, Any] = {}
    for column, cell in cells.items():
        key = column.replace("-", "_").replace(" ", "_")
        if key not in _COLUMNS or is_empty(cell):
            continue
        name, read = _COLUMNS[key]
        # In a column of free text, such as `stop`, "None" is a real value.
        is_free_text = isinstance(SETTINGS[name].type, Text | Texts)
        if not is_free_text and str(cell).strip().lower() in _NO_VALUE:
            continue
        try:
            value = read(cell)
        except ValueError as error:
            raise InputError(f"{column} must be {error}, got {cell!r:.60}; {_REMEDY}") from None
        if not is_empty(value) and settings.setdefault(name, value) != value:
            raise InputError(
                f"{column} is {value}, but another column sets {name} to {settings[name]}"
            )
    return settings


def settings_of_request(url: object, body: Mapping[str, object]) -> dict[str, Any]:
    """Returns the settings in a line of an OpenAI batch file. Raises for an unsupported field that would matter."""
    if url is not None and not str(url).endswith("/completions"):
        raise InputError(
            f"only requests for /v1/chat/completions and /v1/completions are read, got {url!r:.60}"
        )
    known = _COLUMNS.keys() | _HARMLESS_IN_BATCH
    _require_neutral({name: value for name, value in body.items() if name not in known})
    settings = settings_of(body)
    if "messages" not in body:
        settings["chat"] = False
    return settings


def _require_neutral(fields: Mapping[str, object]) -> None:
    """Raises if one of these unsupported OpenAI fields has a value that would change the answer, such as `n=2`."""
    for name, value in fields.items():
        if not is_empty(value) and value != _NEUTRAL_IN_BATCH.get(name):
            raise InputError(
                f"{name} is {value!r:.60}, which would not be followed; remove it or, {_REMEDY}"
            )
