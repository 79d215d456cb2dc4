"""Finds the prompt in each row of a file, with its settings and any endings to score."""

import dataclasses
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mcsd_jax.core.prompts import (
    Prompt,
    fill,
    is_conversation,
    is_token_ids,
    require_content,
    with_system,
)
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.records import STDIN, TextRow, cell_value, column_key, read_records
from mcsd_jax.text.row_settings import is_empty, settings_of, settings_of_request

_FIELDS = (
    "messages",
    "conversations",
    "prompt",
    "instruction",
    "question",
    "turns",
    "text",
    "input_ids",
)
# In a CSV or TSV file, a cell of one of these columns is parsed as a list.
_LISTS = ("conversations", "turns", "input_ids", "endings", "choices", "options")
_ENDINGS = ("ending", "endings", "continuation", "completion", "choices")
# These columns hold a passage that is appended to the prompt, such as Alpaca's `input` after its `instruction`.
_PASSAGES = {"instruction": ("input", "context"), "question": ("context",)}
# Columns with these names are part of the question, so leaving one out of the prompt is an error.
_PART = re.compile(
    r"tools|input|context|passage|article|history|choices|options|(op|option|choice)[ _]?[a-e0-9]"
)
_SYSTEM = ("system", "system_prompt")
# This maps ShareGPT's names for the speakers to the usual roles.
_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
# This matches a template's `{column}` placeholders. The first branch skips LaTeX such as \boxed{answer}.
_PLACEHOLDER = re.compile(r"\\[a-z]{2,}\{(?!prompt\})[^{}]*\}|\{([^{}]+)\}")

Ending = str | Sequence[int]
Row = TypeVar("Row")


@dataclasses.dataclass(frozen=True)
class PromptRow:
    """A prompt from a file.

    Attributes:
        group: the set that the prompt belongs to: its row's `category`, or else its file's name.
        place: its file and line, for error messages.
        columns: the cells of its row that did not go into the prompt.
        settings: the row's own settings, under the names that `Pipeline.generate` uses.
    """

    prompt: Prompt
    group: str
    place: str = ""
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class EndingsRow(NamedTuple):
    """A context from a file, and its endings: the continuations whose likelihood after it is to be scored."""

    context: PromptRow
    endings: list[Ending]


def read_prompts(
    path: str | os.PathLike[str],
    *,
    field: str | None = None,
    template: str | None = None,
    skip: int = 0,
    limit: int | None = None,
    encoding: str | None = None,
    system: str | None = None,
    keep_last_answer: bool = False,
    row_settings: bool = True,
) -> list[PromptRow]:
    """Reads the prompts of a file, whose name gives its format. The path `-` is standard input.

    Args:
        field: the key or column that holds the prompt. By default, usual names such as `messages` and `prompt` are
            tried.
        template: text in which `{prompt}` is replaced by each prompt, and `{name}` by the row's column of that name.
        skip, limit: leave out the first `skip` prompts, and take at most `limit`.
        encoding: is needed only for a file that is not Unicode.
        system: the system turn of each prompt that has none.
        keep_last_answer: whether a chat keeps a last turn of the assistant's, which is usually a reference answer.
        row_settings: whether columns such as `temperature` are settings. Otherwise they are only data.
    """
    reader = _Reader(Path(path).expanduser(), field, template, system, row_settings)

    def prompt_row(place: str, record: object) -> PromptRow:
        row = reader.row(place, record)
        return row if keep_last_answer else _without_answer(row)

    return reader.read(prompt_row, skip, limit, encoding)


def read_endings(
    path: str | os.PathLike[str],
    *,
    field: str | None = None,
    template: str | None = None,
    skip: int = 0,
    limit: int | None = None,
    encoding: str | None = None,
    system: str | None = None,
    ending_field: str | None = None,
    row_settings: bool = True,
) -> list[EndingsRow]:
    """Reads each row's context, as `read_prompts` would, and its endings: the continuations to score after it.

    The endings are in the column `ending_field`, or else in one with a usual name, such as `ending` or `choices`. If a
    row has none and its chat ends with the assistant's turn, that turn is the ending.
    """
    reader = _Reader(
        Path(path).expanduser(), field, template, system, row_settings, (*_FIELDS, "context", "ctx")
    )
    names = (column_key(ending_field),) if ending_field else _ENDINGS

    def endings_row(place: str, record: object) -> EndingsRow:
        cells = _by_key(record) if isinstance(record, Mapping) else {}
        name = next((name for name in names if not is_empty(cells.get(name))), None)
        row = reader.row(place, record, ending=name)
        context = _without_answer(row)
        if name is not None:
            is_text = isinstance(record, TextRow)
            follows_ids = is_token_ids(context.prompt)
            return EndingsRow(
                context, _endings(cells[name], name, is_text=is_text, follows_ids=follows_ids)
            )
        if ending_field or context.prompt == row.prompt:
            raise InputError(
                f"there is no ending under {' or '.join(names)}; name its column with --ending-field"
            )
        return EndingsRow(context, _endings(row.prompt[len(context.prompt) :], "the last turn"))

    return reader.read(endings_row, skip, limit, encoding)


@dataclasses.dataclass
class _Reader:
    """Turns one file's records into `PromptRow`s. `named` holds the columns that `template` has placeholders for."""

    path: Path
    field: str | None
    template: str | None
    system: str | None
    row_settings: bool
    usual_fields: tuple[str, ...] = _FIELDS
    named: frozenset[str] = frozenset()

    @property
    def fields(self) -> tuple[str, ...]:
        return (column_key(self.field),) if self.field else self.usual_fields

    def read(
        self,
        convert: Callable[[str, object], Row],
        skip: int,
        limit: int | None,
        encoding: str | None,
    ) -> list[Row]:
        source = "standard input" if self.path == STDIN else str(self.path)
        rows = []
        placeholders = frozenset(
            column_key(name) for name in _PLACEHOLDER.findall(self.template or "") if name
        )
        span = (min(each, sys.maxsize) for each in (skip, skip + (limit or sys.maxsize)))
        try:
            records = list(
                itertools.islice(
                    read_records(self.path, encoding, {*self.fields, *placeholders}), *span
                )
            )
        except InputError as error:
            raise InputError(
                f"{source}{',' if str(error).startswith('line') else ':'} {error}"
            ) from None
        if not records:
            raise InputError(
                f"{source} has no prompts" + (f" after the first {skip}" if skip else "")
            )
        present = {
            column_key(name)
            for _, record in records
            if isinstance(record, Mapping)
            for name in record
        }
        # In a template that has {prompt}, braces that name no column are plain text. Otherwise they are an error.
        required = {
            name for name in placeholders if name.isidentifier() and "prompt" not in placeholders
        }
        self.named = (placeholders & present | required) - {"prompt"}
        for place, record in records:
            try:
                rows.append(convert(f"{source}, {place}", record))
            except InputError as error:
                raise InputError(f"{source}, {place}: {error}") from None
        return rows

    def row(self, place: str, record: object, ending: str | None = None) -> PromptRow:
        """Returns a record's prompt, settings and other columns.

        `ending` names the column that holds a continuation to score, which is kept out of the prompt.
        """
        if not isinstance(record, Mapping):
            if sought := self.field or min(self.named, default=None):
                raise InputError(
                    f"there is no field {sought!r}, since the row is not an object or a table's row"
                )
            prompt = with_system(fill(self.template, _checked(record)), self.system)
            return PromptRow(prompt, self._file_group(), place)

        # A line of an OpenAI batch file has its request under the key "body".
        body = record.get("body") if "custom_id" in record else None
        settings: dict[str, Any] = {}
        if isinstance(body, Mapping):
            settings = settings_of_request(record.get("url"), body) if self.row_settings else {}
            record = {**{name: value for name, value in record.items() if name != "body"}, **body}
        cells = _by_key(record)
        prompt, used = self._prompt(
            {name: cells[name] for name in cells if name != ending or name in self.named}, record
        )
        rest = {name: cells[name] for name in cells if name not in {*used, ending}}
        if self.row_settings and not isinstance(body, Mapping):
            settings = settings_of(rest)
        columns = {name: value for name, value in record.items() if column_key(name) in rest}
        if not self.field:
            _require_whole(columns, cells, has_tools=self.row_settings)
        own_system = next(
            (
                name
                for name in columns
                if column_key(name) in _SYSTEM and not is_empty(columns[name])
            ),
            None,
        )
        prompt = with_system(
            prompt, self.system if own_system is None else _as_text(columns.pop(own_system))
        )
        group = self._file_group() if is_empty(rest.get("category")) else str(rest["category"])
        return PromptRow(prompt, group, place, columns, settings)

    def _file_group(self) -> str:
        return "stdin" if self.path == STDIN else self.path.name.partition(".")[0]

    def _prompt(
        self, cells: Mapping[str, object], record: Mapping[str, object]
    ) -> tuple[Prompt, set[str]]:
        """Returns the prompt with the template applied, and the columns that went into it."""
        if lacking := self.named - cells.keys():
            raise InputError(
                f"the template names {min(lacking)!r}, which is not among {list(record)!r:.200}"
            )
        values = {name: cells[name] for name in self.named}
        used = set(self.named)
        if isinstance(record, TextRow):
            values |= {name: cell_value(str(cells[name])) for name in self.named & {*_LISTS}}
        if not self.named or "prompt" in map(column_key, _PLACEHOLDER.findall(self.template or "")):
            unnamed = {
                name: cells[name] for name in cells if name in self.fields or name not in self.named
            }
            values["prompt"], read = self._own_prompt(unnamed, is_text=isinstance(record, TextRow))
            used.update(read)
        if not self.named:
            return fill(self.template, _checked(values["prompt"])), used
        if not isinstance(values.get("prompt", ""), str):
            raise InputError("a template cannot hold chat messages or token ids")

        def filled(found: re.Match[str]) -> str:
            return _as_text(values.get(column_key(found[1] or ""), found[0]))

        # All placeholders are filled in one pass, so that braces inside a value are never taken for placeholders.
        return _checked(_PLACEHOLDER.sub(filled, self.template or "")), used

    def _own_prompt(
        self, cells: Mapping[str, object], *, is_text: bool
    ) -> tuple[object, tuple[str, ...]]:
        """Returns a row's prompt before any template is applied, and the names of the columns that it came from.

        If the row also has a column such as `input` or `context`, its text is appended to the prompt.
        """
        present = [name for name in self.fields if name in cells]
        if not present:
            sought = repr(self.field) if self.field else "for the prompt"
            raise InputError(
                f"there is no field {sought} among {list(cells)!r:.200}; name one with --field"
            )
        name = next((name for name in present if cells[name] is not None), present[0])
        value = cells[name]
        if isinstance(value, str) and (is_text or name in ("messages", "conversations")):
            value = _parsed(value, name)
        if (
            isinstance(value, list)
            and value
            and all(isinstance(turn, dict) and "from" in turn for turn in value)
        ):
            value = [
                {"role": _SPEAKERS.get(str(t["from"]), t["from"]), "content": t.get("value")}
                for t in value
            ]
        if name == "turns" and isinstance(value, list) and value and not is_conversation(value):
            return value[0], (name,)
        if name in _PASSAGES and not self.field and isinstance(value, str):
            instances = cells.get("instances")  # Alpaca's seed tasks keep their input there.
            instances = cell_value(instances) if isinstance(instances, str) else instances
            first = (
                instances[0]
                if isinstance(instances, list) and instances and isinstance(instances[0], dict)
                else cells
            )
            passages = {
                each: _as_text(first.get(each))
                for each in _PASSAGES[name]
                if not isinstance(first.get(each), list | dict)
            }
            return "\n\n".join(part for part in (value, *passages.values()) if part.strip()), (
                name,
                *passages,
            )
        return value, (name,)


def _by_key(record: Mapping[str, object]) -> dict[str, object]:
    return {column_key(name): value for name, value in record.items()}


def _parsed(text: str, name: str) -> object:
    """Parses a text cell as a list if it holds chat messages, or if the column `name` is one that holds lists.

    Any other cell is returned unchanged.
    """
    value = cell_value(text)
    if is_conversation(value) or (name in _LISTS and not isinstance(value, str)):
        return value
    looks_like_chat = re.match(
        r"\s*\[\s*\{" + ("" if name == "messages" else r"\s*.(role|content|from)\b"), text
    )
    if looks_like_chat and isinstance(value, list) and "from" in value[0]:
        return value
    if looks_like_chat:
        raise InputError(f"{name} must be a JSON list of objects with 'role' and 'content'")
    if name in _LISTS and text.lstrip().startswith("["):
        raise InputError(f"{name} must be a JSON list, got {text!r:.60}")
    return text


def _checked(prompt: object) -> Prompt:
    if not (isinstance(prompt, str) or is_conversation(prompt) or is_token_ids(prompt)):
        raise InputError(f"expected text, chat messages or token ids, got {prompt!r:.60}")
    require_content(prompt)
    return prompt


def _as_text(value: object) -> str:
    """Returns a cell as text. A list gives a line for each item, and anything else that is not text is written as
    JSON.
    """
    if is_empty(value):
        return ""
    items = value if isinstance(value, list) else [value]
    return "\n".join(
        each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in items
    )


def _require_whole(
    left_out: Mapping[str, object], cells: Mapping[str, object], *, has_tools: bool
) -> None:
    """Raises if the prompt leaves out a column that is plainly part of the question, such as `context` or `choices`."""
    letters = {*"abcde"} if len(cells.keys() & {*"abcd"}) > 1 else set()
    parts = [
        name
        for name, value in left_out.items()
        if (_PART.fullmatch(key := column_key(name)) or key in letters)
        and not (is_empty(value) or value == "[]" or (key == "tools" and has_tools))
    ]
    if parts:
        raise InputError(
            f"the prompt would lack the row's {', '.join(parts)}; add that with --template "
            f"'{{prompt}} {{{parts[0]}}}', or name the prompt's own column with --field"
        )


def _without_answer(row: PromptRow) -> PromptRow:
    """Leaves out the assistant's turns at the end of a chat."""
    prompt = row.prompt
    while is_conversation(prompt) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    require_content(prompt)
    return dataclasses.replace(row, prompt=prompt)


def _endings(
    value: object, name: str, *, is_text: bool = False, follows_ids: bool = False
) -> list[Ending]:
    """Returns the continuations to score in one cell.

    The cell may hold a text, token ids, an assistant's message, or a list of texts or of lists of ids.

    In a CSV file (`is_text`), `[1, 2]` is read as token ids only if the context is token ids too (`follows_ids`).
    """
    if isinstance(value, str) and (name in _LISTS or is_text):
        value = _parsed(value, name)
    if (
        isinstance(value, str)
        and is_text
        and isinstance(listed := cell_value(value), list)
        and listed
    ):
        value = listed if follows_ids or all(isinstance(each, str) for each in listed) else value
    if isinstance(value, Mapping):  # In ARC, choices have a label and a text.
        value = value.get("text", value)
    if is_conversation(value) and len(value) == 1 and not value[0].get("tool_calls"):
        value = value[0].get("content")
    # In a column of lists, such as `choices`, [1, 2] could be two numeric choices or one choice's token ids. It is
    # split into numbers here, which the check below refuses.
    is_several = isinstance(value, list) and (name in _LISTS or not is_token_ids(value))
    endings: list[Any] = value if is_several and isinstance(value, list) else [value]
    if not endings or not all(
        (isinstance(each, str) and each) or is_token_ids(each) for each in endings
    ):
        raise InputError(
            f"each ending in {name} must be text or a list of token ids, and not empty; got {value!r:.60}"
        )
    return endings
