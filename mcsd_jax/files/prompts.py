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
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mcsd_jax.core.errors import InputError
from mcsd_jax.core.prompts import Prompt, fill, is_conversation, is_token_ids, require_content
from mcsd_jax.files.text import read_text

_FIELDS = ("messages", "prompt", "instruction", "question", "turns", "text", "input_ids")
_PASSAGES = {"instruction": ("input", "context"), "question": ("context",)}  # these follow the prompt
_EASILY_MISSED = ("system", "system_prompt", "tools", "input", "context", "passage", "choices", "options")
_TITLE_ROWS = 20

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
) -> list[PromptRow]:
    """The prompts of a file, whose name gives its format.

    Args:
        field: the key or column that holds the prompt; by default the first there is of a few usual ones.
        template: text in which `{prompt}` stands for each prompt.
        skip, limit: leave out the first `skip` prompts, and take at most `limit`.
        encoding: needed if it is neither Unicode nor Windows-1252.
    """
    path = Path(path).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    text, rows = read_text(path, encoding), []
    records = _json(text) if suffix in (".json", ".jsonl", ".ndjson") else _lines(text)
    records = _table(text, field, path) if suffix in (".csv", ".tsv") else records
    first = min(skip, len(text))
    try:
        for place, record in itertools.islice(records, first, first + min(limit or len(text), len(text))):
            try:
                prompt, columns = _row(record, field)
                group = str(_by_key(columns).get("category") or path.name.partition(".")[0])
                rows.append(PromptRow(fill(template, prompt), group, f"{path}, {place}", columns))
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
    except InputError as error:
        raise InputError(f"{path}, {error}") from None
    if not rows:
        raise InputError(f"{path} has no prompts" + (f" after the first {skip}" if skip else ""))
    unread = {name for row in rows for name, value in row.columns.items() if value and _key(name) in _EASILY_MISSED}
    if unread and not field:
        warnings.warn(
            f"{path}: the prompts leave out {', '.join(sorted(unread))}; if that is meant, say so with --field",
            stacklevel=2,
        )
    return rows


def _lines(text: str) -> Iterator[Record]:
    # Not splitlines: it also breaks at characters that a prompt may contain.
    return ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _json(text: str) -> Iterator[Record]:
    """One list, or one value after another, as in JSON Lines."""
    decoder, something, line, start, end = json.JSONDecoder(), re.compile(r"\S"), 1, 0, 0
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


def _table(text: str, field: str | None, path: Path) -> Iterator[Record]:
    """The header is the first row that names the prompt's column, and the separator is the one under which it does."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    wanted, lines = {_key(field)} if field else set(_FIELDS), io.StringIO(text).readlines()
    headers = [
        (number, separator, names)
        for number, line in enumerate(lines[:_TITLE_ROWS])
        for separator in ",;\t|"
        if line.strip(",;\t| \n") and (names := next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
    ]
    if not headers:
        return
    start, separator, _ = max(headers, key=lambda it: (bool(wanted & set(map(_key, it[2]))), -it[0], len(it[2])))
    if any(number < start and not lines[number].lower().startswith("sep=") for number, *_ in headers):
        warnings.warn(f"{path}: taking line {start + 1} as the header, and leaving out what is above it", stacklevel=3)
    (_, header), *rows = _cells(lines, start, separator)
    for name in wanted:
        if [*map(_key, header)].count(name) > 1:
            raise InputError(f"the header has two columns named {name!r}")
    for span, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(f"line {span[0]}: more cells than the header has; quote a prompt that has {separator!r}")
        if separator == "\t" and len(span) > 1 and all(lines[at - 1].count("\t") == len(header) - 1 for at in span):
            warnings.warn(
                f'{path}: a " joins lines {span[0]} to {span[-1]} into one row; if they are several, remove it',
                stacklevel=3,
            )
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


def _row(record: Any, field: str | None) -> tuple[Prompt, dict[str, Any]]:
    """The prompt, and the other columns."""
    prompt, columns = record, {}
    if isinstance(record, Mapping):
        prompt, read = _prompt(_by_key(record), field, is_text=isinstance(record, _Cells))
        columns = {name: value for name, value in record.items() if _key(name) not in read}
    elif field:
        raise InputError(f"there is no field {field!r}, since the row is not an object or a table's row")
    if not (isinstance(prompt, str) or is_conversation(prompt) or is_token_ids(prompt)):
        raise InputError(f"expected text, chat messages or token ids, got {prompt!r:.60}")
    require_content(prompt)
    return prompt, columns


def _prompt(record: Mapping[str, Any], field: str | None, *, is_text: bool) -> tuple[Any, tuple[str, ...]]:
    """The prompt, and the fields that went into it."""
    name = next((name for name in ([_key(field)] if field else _FIELDS) if name in record), None)
    if name is None:
        sought = repr(field) if field else "for the prompt"
        raise InputError(f"there is no field {sought} among {list(record)!r:.200}; name one with --field")
    value = record[name]
    if isinstance(value, str) and (is_text or name == "messages"):
        value = _listed(value, name)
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
            if is_conversation(value := parse(text.strip())) or name in ("turns", "input_ids"):
                return value
    if name == "messages" and re.match(r"\s*\[\s*\{", text):
        raise InputError("messages must be a JSON list of objects with 'role' and 'content'")
    return text


def _by_key(record: Mapping[str, Any]) -> dict[str, Any]:
    return {_key(name): value for name, value in record.items()}


def _key(name: str) -> str:
    return name.strip().casefold()
