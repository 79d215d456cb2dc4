"""Prompt files: JSON, JSON Lines, CSV, or a prompt per line."""

import csv
import dataclasses
import io
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mcsd_jax.textfiles import read_text

_FIELDS = ("messages", "prompt", "instruction", "question", "turns", "text")
_SPACE, _SPACE_OR_COMMA = re.compile(r"\s*"), re.compile(r"[\s,]*")

Prompt = str | Sequence[Mapping[str, Any]]  # text, or chat messages
Record = tuple[str, Any]  # where it stands in the file, and what it holds


@dataclasses.dataclass(frozen=True)
class PromptRow:
    """A prompt from a file.

    Attributes:
        group: the set that it belongs to: its file's name, or its `category` if it has one.
        place: its file and line, for messages.
    """

    prompt: Prompt
    group: str
    place: str = ""


def read_prompts(
    path: str | os.PathLike[str],
    *,
    field: str | None = None,
    template: str | None = None,
    skip: int = 0,
    limit: int | None = None,
) -> list[PromptRow]:
    """The prompts of a file, whose name gives its format.

    Args:
        field: the key or column that holds the prompt; by default the first there is of a few usual ones.
        template: text in which `{prompt}` stands for each prompt.
        skip, limit: leave out the first `skip` prompts, and take at most `limit`.
    """
    path = Path(path).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    reader = {".json": _json, ".jsonl": _json, ".ndjson": _json, ".csv": _table, ".tsv": _table}.get(suffix, _lines)
    text, rows = read_text(path), []
    try:
        for place, record in itertools.islice(reader(text, field), skip, None if limit is None else skip + limit):
            try:
                prompt, category = _row(record, field)
                group = category or path.name.partition(".")[0]
                rows.append(PromptRow(fill(template, prompt), group, f"{path}, {place}"))
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None
    if not rows:
        raise ValueError(f"{path} has no prompts" + (f" after the first {skip}" if skip else ""))
    return rows


def is_conversation(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in value)


def require_content(prompt: Any) -> None:
    """Raise if there is nothing to answer: blank text, or a blank last message."""
    last = (prompt[-1]["content"] or "") if is_conversation(prompt) else prompt
    if isinstance(last, str) and not last.strip():
        raise ValueError("the prompt is empty" if last is prompt else "the last message is empty")


def fill(template: str | None, prompt: Prompt) -> Prompt:
    if template is None:
        return prompt
    if "{prompt}" not in template or not isinstance(prompt, str):
        raise ValueError("a template must contain {prompt}, and cannot hold chat messages")
    return template.replace("{prompt}", prompt)


def _lines(text: str, field: str | None) -> Iterator[Record]:
    # Not splitlines: it also breaks at characters that a prompt may contain.
    return ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _json(text: str, field: str | None) -> Iterator[Record]:
    """One list, or one value after another, as in JSON Lines."""
    for line, start, value in _values(text, 0, 1, _SPACE):
        if isinstance(value, list) and not is_conversation(value):
            items = itertools.islice(_values(text, start + 1, line, _SPACE_OR_COMMA), len(value))
            yield from ((f"line {line}, item {number}", item) for number, (line, _, item) in enumerate(items, 1))
        else:
            yield f"line {line}", value


def _values(text: str, position: int, line: int, gap: re.Pattern[str]) -> Iterator[tuple[int, int, Any]]:
    """The JSON values from `position` on, which is in `line`, each with the line and position where it starts."""
    decoder = json.JSONDecoder()
    while (start := gap.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {error.lineno if text[start] == '[' else line}: not valid JSON ({error.msg})"
            ) from None
        except RecursionError:
            raise ValueError(f"line {line}: the JSON is nested too deeply") from None
        yield line, start, value
        line, position = line + text.count("\n", start, end), end


def _table(text: str, field: str | None) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    wanted = {_key(field)} if field else set(_FIELDS)

    def rows(separator: str) -> Iterator[tuple[int, list[str]]]:
        spaced = f"{separator} " in text.lstrip().partition("\n")[0]  # then the space belongs to the separator
        quote = None if separator == "\t" and _has_bare_quotes(text) else '"'
        reader = csv.reader(
            io.StringIO(text), delimiter=separator, quotechar=quote, skipinitialspace=spaced, strict=True
        )
        try:
            for cells in reader:
                if "".join(cells).strip(",;\t| ") and not (
                    reader.line_num == 1 and cells[0].lower().startswith("sep=")
                ):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise ValueError(f"line {reader.line_num}: not valid CSV ({error})") from None

    def header_with(separator: str) -> list[str]:
        try:
            return [_key(name) for name in next(rows(separator), (0, []))[1]]
        except ValueError:
            return []

    separator = max(",;\t|", key=lambda each: (bool(wanted & set(header_with(each))), len(header_with(each))))
    header = header_with(separator)
    for name in wanted:
        if header.count(name) > 1:
            raise ValueError(f"the header has two columns named {name!r}")
    for line, cells in itertools.islice(rows(separator), 1, None):
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(f"line {line}: more cells than the header has; quote a prompt that contains {separator!r}")
        yield f"line {line}", dict(zip(header, [*cells, *[""] * len(header)], strict=False))


def _has_bare_quotes(text: str) -> bool:
    """A spreadsheet quotes cells between tabs too, but most programs do not. Text after a closing quote shows which."""
    try:
        list(csv.reader(io.StringIO(text), delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def _row(record: Any, field: str | None) -> tuple[Prompt, str]:
    """The prompt, and its category if it has one."""
    prompt, category = record, ""
    if isinstance(record, Mapping):
        record = {_key(name): value for name, value in record.items()}
        prompt, category = _prompt(record, field), str(record.get("category") or "")
    elif field:
        raise ValueError(f"there is no field {field!r}, since the row is not an object or a table's row")
    if not isinstance(prompt, str) and not is_conversation(prompt):
        raise ValueError(f"expected text or chat messages, got {prompt!r:.60}")
    require_content(prompt)
    return prompt, category


def _prompt(record: Mapping[str, Any], field: str | None) -> Any:
    name = next((name for name in ([_key(field)] if field else _FIELDS) if name in record), None)
    if name is None:
        sought = repr(field) if field else "for the prompt"
        raise ValueError(f"there is no field {sought} among {list(record)!r:.200}; name one with --field")
    value = record[name]
    if name == "turns" and isinstance(value, list) and value:
        return value[0]
    if name == "instruction" and not field and isinstance(value, str):  # Alpaca, in either of its forms
        instances = record.get("instances")
        first = instances[0] if isinstance(instances, list) and instances and isinstance(instances[0], dict) else record
        return "\n\n".join(part for part in (value, str(first.get("input") or "")) if part.strip())
    return value


def _key(name: str) -> str:
    return name.strip().casefold()
