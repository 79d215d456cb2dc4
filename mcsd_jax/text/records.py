"""Splits a JSON, JSON Lines, CSV, Parquet or text file into records, without asking what they mean."""

import ast
import contextlib
import csv
import io
import json
import re
import sys
from collections.abc import Iterator, Set
from pathlib import Path
from typing import NamedTuple

from mcsd_jax.core.prompts import is_conversation, is_token_ids
from mcsd_jax.system.errors import InputError, one_line
from mcsd_jax.system.files import decoded

STDIN = Path("-")
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20
_UNREADABLE = (".xlsx", ".xls", ".ods", ".arrow", ".zip", ".zst", ".bz2", ".xz")


class Record(NamedTuple):
    """One row of a file. `place` says where it stands, as in "line 3"."""

    place: str
    value: object


class TextRow(dict[str, str]):
    """A row of a CSV file, in which numbers and lists are text too."""


def column_key(name: str) -> str:
    """Returns a column's name in the form in which names are compared: caseless, and without surrounding spaces."""
    return name.strip().casefold()


def read_records(path: Path, encoding: str | None, columns: Set[str]) -> Iterator[Record]:
    """Yields the records of a file, whose name gives its format. A table's header must name one of `columns`."""
    data = sys.stdin.buffer.read() if path == STDIN else path.read_bytes()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _UNREADABLE:
        raise InputError(
            f"{suffix} files are not read; save the rows as CSV, JSON Lines or Parquet"
        )
    if suffix == ".parquet" or data[:4] == data[-4:] == b"PAR1":
        return _parquet(data)
    text = _unfenced(decoded(data, encoding))
    suffix = _suffix_of_stream(text, columns) if path == STDIN else suffix
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json(text)
    if suffix in (".csv", ".tsv"):
        return _table(text, columns, "\t" if suffix == ".tsv" else ",")
    # The text is split only at "\n". `splitlines` would also split at characters such as U+2028 inside a prompt.
    return (
        Record(f"line {number}", line)
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip()
    )


def cell_value(text: str) -> object:
    """Parses a text cell that holds a list or a dict, in JSON or as Python's `repr`. Other text is left as it is."""
    if text.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(text.strip())
            # The value must print back as the same text, since Python would misread NumPy's ['a' 'b'] as ['ab'].
            if "".join(repr(value).split()) == "".join(text.split()):
                return value
    return text


def _unfenced(text: str) -> str:
    """Blanks a Markdown code fence around the whole text, which a file that was copied from a chat has."""
    found = re.fullmatch(r"(\s*)```[\w-]*[ \t]*(\n.*\n)```\s*", text, re.DOTALL)
    return found[1] + found[2] if found else text


def _suffix_of_stream(text: str, columns: Set[str]) -> str:
    """Guesses a file suffix, such as ".csv", from the first line of standard input, which has no name."""
    first = text.lstrip().partition("\n")[0]
    if _header([first], columns, ",") is not None and not first.startswith(("{", "[")):
        return ".csv"
    return ".json" if re.match(r'\{|\[\s*([\[{"]|\d+\s*,|$)|".*"\s*$', first) else ".txt"


def _parquet(data: bytes) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError("reading Parquet needs pyarrow; pip install 'mcsd-jax[parquet]'") from None

    def as_written(value: object) -> object:
        """Drops the null keys that Parquet adds: it gives each object in a column every key that any of them has."""
        if isinstance(value, dict):
            return {
                key: as_written(item)
                for key, item in value.items()
                if item is not None or key == "content"
            }
        if isinstance(value, list | tuple):
            return [as_written(item) for item in value]
        return value if isinstance(value, str | int | float | None) else str(value)

    try:
        batches = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches(1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield Record(f"row {number}", {name: as_written(value) for name, value in row.items()})
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"not a valid Parquet file ({one_line(error)})") from None


def _json(text: str) -> Iterator[Record]:
    """Yields the records of a JSON or JSON Lines file.

    Each item of a top-level list is a record, unless the list is itself one prompt: chat messages or token ids.
    """
    decoder = json.JSONDecoder()
    something = re.compile(r"[^\s\ufeff]")
    line = 1
    start = 0
    end = 0
    while found := something.search(text, end):
        line = line + text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line = error.lineno if found[0] == "[" else line
            raise InputError(f"line {line}: not valid JSON ({error.msg})") from None
        except (RecursionError, ValueError):
            raise InputError(
                f"line {line}: the JSON is nested too deeply, or has too long a number"
            ) from None
        if isinstance(value, list) and not is_conversation(value) and not is_token_ids(value):
            yield from (
                Record(f"item {n} of the list at line {line}", item)
                for n, item in enumerate(value, 1)
            )
        else:
            yield Record(f"line {line}", value)


def _header(lines: list[str], columns: Set[str], usual: str) -> tuple[int, str] | None:
    """Finds a table's header, the first line that names one of `columns`. Returns its index and its separator.

    A header with only one column has the `usual` separator.
    """
    for index, line in enumerate(lines[:_TITLE_ROWS]):
        names = {each: _split(line, each) for each in _SEPARATORS}
        if fitting := [each for each in _SEPARATORS if columns & set(map(column_key, names[each]))]:
            return index, max(fitting, key=lambda each: (len(names[each]), each == usual))
    return None


def _split(line: str, separator: str) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), len(line)))
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _table(text: str, columns: Set[str], usual: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text).readlines()
    if not text.strip(f"{_SEPARATORS} \n"):
        return
    if (found := _header(lines, columns, usual)) is None:
        first = text.lstrip().partition("\n")[0]
        raise InputError(
            f"no header names the prompt's column; name one with --field (the first line is {first!r:.200})"
        )
    start, separator = found
    (_, header), *rows = _cells(lines, start, separator)
    # Lines above the header are skipped as a title. But a line with as many cells as the header is data, which would be
    # lost.
    for line in lines[:start]:
        if (
            sum(bool(cell.strip()) for cell in _split(line, separator)) >= len(header)
            and line[:4].lower() != "sep="
        ):
            raise InputError(
                f"line {start + 1} looks like the header, but there are rows above it; put it first"
            )
    for name in columns:
        if [*map(column_key, header)].count(name) > 1:
            raise InputError(f"the header has two columns named {name!r}")
    for span, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"line {span[0]}: more cells than the header has; quote a prompt that has {separator!r}"
            )
        # A stray quote in a TSV file joins several rows into one cell. The sign is a cell with a line break, and with
        # tabs too unless the file has only one column.
        if separator == "\t" and any(
            "\n" in cell and ("\t" in cell or len(header) == 1) for cell in cells
        ):
            raise InputError(
                f'line {span[0]}: a " joins it to line {span[-1]}; remove it, or save the file as CSV'
            )
        # Blank rows are skipped, and so are repeats of the header, which concatenated files have.
        if "".join(cells).strip(f"{_SEPARATORS} ") and cells != header:
            padded = [*cells, *[""] * len(header)]
            yield Record(
                f"line {span[0]}", TextRow(zip(map(str.strip, header), padded, strict=False))
            )


def _cells(
    lines: list[str], start: int, separator: str, quote: str | None = '"'
) -> list[tuple[range, list[str]]]:
    """Returns each row from the header on, with the numbers of the lines that it spans."""
    spaced = f"{separator} " in lines[start]  # Then the space belongs to the separator.
    reader = csv.reader(
        lines[start:], delimiter=separator, quotechar=quote, skipinitialspace=spaced, strict=True
    )
    rows = []
    first = start + 1
    try:
        for cells in reader:
            following = start + reader.line_num + 1
            rows.append((range(first, following), cells))
            first = following
    except csv.Error as error:
        # Most programs write TSV without quoting, so a quote may be plain text. The file is read again in that way.
        if separator == "\t" and "expected after" in str(error):
            return _cells(lines, start, separator, None)
        raise InputError(f'line {first}: not valid CSV ({error}); look for a stray "') from None
    return rows
