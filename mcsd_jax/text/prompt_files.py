"""Prompt files: JSON, JSON Lines, CSV, or a prompt per line."""

import ast
import contextlib
import csv
import dataclasses
import io
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mcsd_jax.core.prompts import Prompt, fill, is_conversation, is_token_ids, require_content, with_system
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.files import read_text

_FIELDS = ("messages", "conversations", "prompt", "instruction", "question", "turns", "text", "input_ids")
_PASSAGES = {"instruction": ("input", "context"), "question": ("context",)}  # these follow the prompt
# A prompt without one of these would be another question.
_PARTS = ("tools", "input", "context", "passage", "article", "history", "choices", "options", "a", "b", "c", "d")
_SYSTEM = ("system", "system_prompt")
_SPEAKERS = {"human": "user", "gpt": "assistant"}  # ShareGPT's
_TITLE_ROWS = 20
_PLACE = re.compile(r"\{([^{}]+)\}")

Record = tuple[str, Any]  # where it stands in the file, and what it holds


@dataclasses.dataclass(frozen=True)
class PromptRow:
    """A prompt from a file.

    Attributes:
        group: the set that it belongs to: its file's name, or its `category` if it has one.
        place: its file and line, for messages.
        columns: what else its row holds.
    """

    prompt: Prompt
    group: str
    place: str = ""
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class _Cells(dict[str, str]):
    """A table's row, in which a list too is text."""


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
) -> list[PromptRow]:
    """The prompts of a file, whose name gives its format.

    Args:
        field: the key or column that holds the prompt; by default the first there is of a few usual ones.
        template: text in which `{prompt}` stands for each prompt, and any other column's name for its value.
        skip, limit: leave out the first `skip` prompts, and take at most `limit`.
        encoding: needed if it is not Unicode.
        system: the system turn of each prompt that has none.
        keep_last_answer: whether a chat that ends with the assistant's turn keeps it. As a rule it is a reference.
    """
    path = Path(path).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    text, rows = read_text(path, encoding), []
    records = _json(text) if suffix in (".json", ".jsonl", ".ndjson") else _lines(text)
    records = _table(text, field, template) if suffix in (".csv", ".tsv") else records
    first = min(skip, len(text))
    try:
        for place, record in itertools.islice(records, first, first + min(limit or len(text), len(text))):
            try:
                prompt, columns = _row(record, field, template)
                prompt, columns = _as_chat(prompt, columns, system, keep_last_answer)
                group = str(_by_key(columns).get("category") or path.name.partition(".")[0])
                rows.append(PromptRow(prompt, group, f"{path}, {place}", columns))
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
    except InputError as error:
        raise InputError(f"{path}, {error}") from None
    if not rows:
        raise InputError(f"{path} has no prompts" + (f" after the first {skip}" if skip else ""))
    return rows


def _lines(text: str) -> Iterator[Record]:
    # Not splitlines: it also breaks at characters that a prompt may contain.
    return ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _json(text: str) -> Iterator[Record]:
    """One list, or one value after another, as in JSON Lines."""
    decoder, something, line, start, end = json.JSONDecoder(), re.compile(r"[^\s\ufeff]"), 1, 0, 0
    while found := something.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"line {error.lineno if found[0] == '[' else line}: not valid JSON ({error.msg})"
            ) from None
        except (RecursionError, ValueError):
            raise InputError(f"line {line}: the JSON is nested too deeply, or has too long a number") from None
        if isinstance(value, list) and not is_conversation(value) and not is_token_ids(value):
            yield from ((f"item {number} of the list at line {line}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _table(text: str, field: str | None, template: str | None) -> Iterator[Record]:
    """The header is the first row that names the prompt's column, and the separator is the one under which it does."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    named = {_key(name) for name in _PLACE.findall(template or "")}
    wanted, lines = {_key(field)} if field else {*_FIELDS, *named}, io.StringIO(text).readlines()
    headers = [
        (number, separator, names)
        for number, line in enumerate(lines[:_TITLE_ROWS])
        for separator in ",;\t|"
        if line.strip(",;\t| \n") and (names := next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
    ]
    if not headers:
        return
    start, separator, _ = max(headers, key=lambda it: (bool(wanted & set(map(_key, it[2]))), -it[0], len(it[2])))
    (_, header), *rows = _cells(lines, start, separator)
    # A title has one cell, and so has a prompt that stands above a lone column's name.
    above = (line for line in lines[:start] if line.strip(",;\t| \n") and not line.lower().startswith("sep="))
    for line in above:
        if len([cell for cell in next(csv.reader([line], delimiter=separator)) if cell.strip()]) >= len(header):
            raise InputError(f"line {start + 1} looks like the header, but there are rows above it; put it first")
    for name in wanted:
        if [*map(_key, header)].count(name) > 1:
            raise InputError(f"the header has two columns named {name!r}")
    for span, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(f"line {span[0]}: more cells than the header has; quote a prompt that has {separator!r}")
        if separator == "\t" and len(span) > 1 and all(lines[at - 1].count("\t") == len(header) - 1 for at in span):
            raise InputError(f'line {span[0]}: a " joins it to line {span[-1]}, though each has a whole row; remove it')
        if "".join(cells).strip(",;\t| "):
            yield f"line {span[0]}", _Cells(zip(map(str.strip, header), [*cells, *[""] * len(header)], strict=False))


def _cells(lines: list[str], start: int, separator: str, quote: str | None = '"') -> list[tuple[range, list[str]]]:
    """Each row from line `start` on, with the numbers of its lines."""
    spaced = f"{separator} " in lines[start]  # then the space belongs to the separator
    reader = csv.reader(lines[start:], delimiter=separator, quotechar=quote, skipinitialspace=spaced, strict=True)
    rows, first = [], start + 1
    try:
        for cells in reader:
            rows.append((range(first, first := start + reader.line_num + 1), cells))
    except csv.Error as error:
        if separator == "\t" and "expected after" in str(error):  # a spreadsheet quotes cells, but most programs do not
            return _cells(lines, start, separator, None)
        raise InputError(f'line {first}: not valid CSV ({error}); look for a stray "') from None
    return rows


def _row(record: Any, field: str | None, template: str | None) -> tuple[Prompt, dict[str, Any]]:
    """The prompt, and the other columns."""
    prompt, columns, named = record, {}, set()
    if isinstance(record, Mapping):
        if isinstance(record.get("body"), Mapping) and "custom_id" in record:  # a line of an OpenAI batch file
            record = {**{name: value for name, value in record.items() if name != "body"}, **record["body"]}
        cells, read = _by_key(record), tuple[str, ...]()
        named = {_key(name) for name in _PLACE.findall(template or "")} & cells.keys() - {"prompt"}
        if "{prompt}" in (template or "") or not named:
            prompt, read = _prompt(
                {name: cells[name] for name in cells.keys() - (named - {*_FIELDS})},
                field,
                is_text=isinstance(record, _Cells),
            )
        columns = {name: value for name, value in record.items() if _key(name) not in {*read, *named}}
        _require_whole(columns, field)
    elif field:
        raise InputError(f"there is no field {field!r}, since the row is not an object or a table's row")
    if named and template:
        prompt = _filled(template, {**{name: cells[name] for name in named}, "prompt": prompt})
    if not (isinstance(prompt, str) or is_conversation(prompt) or is_token_ids(prompt)):
        raise InputError(f"expected text, chat messages or token ids, got {prompt!r:.60}")
    require_content(prompt)
    return prompt if named else fill(template, prompt), columns


def _require_whole(columns: Mapping[str, Any], field: str | None) -> None:
    parts = [name for name, value in columns.items() if _key(name) in _PARTS and value not in (None, "", [], {})]
    if not field and parts and {*map(_key, parts)} not in ({"a"}, {"b"}, {"c"}, {"d"}):
        raise InputError(
            f"the prompt would lack the row's {', '.join(parts)}; add that with --template "
            f"'{{prompt}} {{{parts[0]}}}', or name the prompt's own column with --field"
        )


def _filled(template: str, values: Mapping[str, Any]) -> str:
    """In one pass, so that braces in a value stay as they are. A list gives a line for each item."""

    def text(place: re.Match[str]) -> str:
        value = values.get(_key(place[1]), place[0])
        items = value if isinstance(value, list) else ["" if value is None else value]
        return "\n".join(each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in items)

    return _PLACE.sub(text, template)


def _as_chat(
    prompt: Any, columns: dict[str, Any], system: str | None, keep_last_answer: bool
) -> tuple[Prompt, dict[str, Any]]:
    own = next((name for name, value in columns.items() if _key(name) in _SYSTEM and value), None)
    prompt = with_system(prompt, system if own is None else str(columns[own]))
    if is_conversation(prompt) and len(prompt) > 1 and prompt[-1]["role"] == "assistant" and not keep_last_answer:
        prompt = prompt[:-1]
    return prompt, {name: value for name, value in columns.items() if name != own}


def _prompt(record: Mapping[str, Any], field: str | None, *, is_text: bool) -> tuple[Any, tuple[str, ...]]:
    """The prompt, and the fields that went into it."""
    name = next((name for name in ([_key(field)] if field else _FIELDS) if name in record), None)
    if name is None:
        sought = repr(field) if field else "for the prompt"
        raise InputError(f"there is no field {sought} among {list(record)!r:.200}; name one with --field")
    value = record[name]
    if isinstance(value, str) and (is_text or name == "messages"):
        value = _listed(value, name)
    if isinstance(value, list) and value and all(isinstance(turn, dict) and "from" in turn for turn in value):
        speakers = (str(turn["from"]) for turn in value)
        value = [
            {"role": _SPEAKERS.get(who, who), "content": turn.get("value")}
            for who, turn in zip(speakers, value, strict=True)
        ]
    if name == "turns" and isinstance(value, list) and value:
        return value[0], (name,)
    if name in _PASSAGES and not field and isinstance(value, str):
        instances = record.get("instances")  # Alpaca's seed tasks keep their input there
        first = instances[0] if isinstance(instances, list) and instances and isinstance(instances[0], dict) else record
        passages = {each: first.get(each) or "" for each in _PASSAGES[name]}
        passages = {each: str(text) for each, text in passages.items() if not isinstance(text, list | dict)}
        return "\n\n".join(part for part in (value, *passages.values()) if part.strip()), (name, *passages)
    return value, (name,)


def _listed(text: str, name: str) -> Any:
    """The list that a cell spells as JSON, or as pandas does, if it stands for a prompt. Otherwise the text."""
    for parse in (json.loads, ast.literal_eval) if text.lstrip().startswith("[") else ():
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if is_conversation(value := parse(text.strip())) or name in ("turns", "input_ids", "conversations"):
                return value
    if name == "messages" and re.match(r"\s*\[\s*\{", text):
        raise InputError("messages must be a JSON list of objects with 'role' and 'content'")
    return text


def _by_key(record: Mapping[str, Any]) -> dict[str, Any]:
    return {_key(name): value for name, value in record.items()}


def _key(name: str) -> str:
    return name.strip().casefold()
