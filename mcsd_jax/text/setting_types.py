"""The types that a setting of a `Request` can have.

Each type has two jobs. `checked` takes a value that was given in Python. `from_cell` reads a cell of a prompt file,
and raises a `ValueError` that names what it expects, such as "a JSON object".
"""

import dataclasses
import decimal
import numbers
from collections.abc import Iterable
from typing import Any

from mcsd_jax.core.ranges import Range
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.text.records import cell_value

_MAX_DIGITS = 24  # A cell such as 1e999999999 would take minutes to turn into an integer.


class SettingType:
    """The base class of the types of `Request` settings. Used directly, it accepts any Python object, unchecked."""

    def checked(self, value: object, name: str) -> object:
        return value

    def from_cell(self, cell: object) -> object:
        raise ValueError("given in Python")


@dataclasses.dataclass(frozen=True)
class Number(SettingType):
    """A number within `range`.

    Attributes:
        plausible: the narrower range that a prompt file's column may hold. For example, a `temperature` of 23.5 is
            valid, but in a data set it is surely degrees, so the user is asked to say which is meant.
        minus_one_is_zero: whether files, flags and the server read -1 as 0. vLLM's users turn `top_k` off with -1.
    """

    range: Range
    plausible: Range | None = None
    minus_one_is_zero: bool = False

    def checked(self, value: object, name: str) -> float:
        if hasattr(value, "item") and getattr(value, "shape", None) == ():
            value = value.item()
        number: float
        if isinstance(value, numbers.Integral):
            number = int(value)
        elif isinstance(value, numbers.Real) and not self.range.is_whole:
            number = float(value)
        else:
            expected = "a Python integer" if self.range.is_whole else "a number"
            raise InputTypeError(f"{name} must be {expected}, got {value!r:.80}")
        if not self.range.holds(number):
            raise InputError(f"{name} must be {self.range}, got {number}")
        return number

    def within_range(self, number: float) -> float:
        """Returns a number that came from a file, a flag or the server, or raises a `ValueError` naming the range."""
        if self.minus_one_is_zero and number == -1:
            return 0
        if not self.range.holds(number):
            raise ValueError(str(self.range))
        return number

    def from_cell(self, cell: object) -> float:
        if self.range.is_whole:
            return self.within_range(self._whole_from_cell(cell))
        expected = self.plausible or self.range
        # Spreadsheets in many languages write 0.7 as 0,7.
        number = _decimal(str(cell).replace(",", "."))
        if number is None or not expected.holds(float(number)):
            raise ValueError(str(expected))
        return self.within_range(float(number))

    def _whole_from_cell(self, cell: object) -> int:
        # pandas writes 64 as 64.0 if its column has empty cells, so that is accepted. But exactly three decimals are
        # refused, since many countries write a thousand as 1.000.
        number = _decimal(str(cell))
        if number is None or number % 1 or number.as_tuple().exponent == -3:
            raise ValueError(f"{self.range}, with no separator")
        return int(number)


class Switch(SettingType):
    """True or false."""

    def checked(self, value: object, name: str) -> bool:
        return bool(value)

    def from_cell(self, cell: object) -> bool:
        word = str(cell).strip().lower()
        if word not in ("true", "false"):
            raise ValueError("true or false")
        return word == "true"


@dataclasses.dataclass(frozen=True)
class Text(SettingType):
    """A string. With `flag_names_file`, the setting's flag takes the name of a file that holds the string."""

    flag_names_file: bool = False

    def checked(self, value: object, name: str) -> str:
        if not isinstance(value, str):
            raise InputTypeError(f"{name} must be a string, got {value!r:.80}")
        return value

    def from_cell(self, cell: object) -> str:
        if not isinstance(cell, str):
            raise ValueError("a string")
        return cell


class Texts(SettingType):
    """A list of strings that are not empty. A single string is accepted as a list of one."""

    def checked(self, value: object, name: str) -> list[str]:
        is_list = isinstance(value, Iterable) and not isinstance(value, str)
        strings: list[Any] = [*value] if is_list and isinstance(value, Iterable) else [value]
        if not _are_texts(strings):
            raise InputError(f"{name} must be strings that are not empty, got {value!r}")
        return strings

    def from_cell(self, cell: object) -> list[str]:
        strings = _parsed(cell)
        if isinstance(cell, str) and not isinstance(strings, list):
            strings = [cell]
        if not isinstance(strings, list) or not _are_texts(strings):
            raise ValueError("a string or a list of strings")
        return strings


class Json(SettingType):
    """A JSON object."""

    def from_cell(self, cell: object) -> dict[Any, Any] | list[Any]:
        return json_object(cell)


class JsonList(Json):
    """A JSON list of objects."""

    def from_cell(self, cell: object) -> list[dict[str, Any]]:
        items = _parsed(cell)
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise ValueError("a JSON list of objects")
        return items


class TokenNumbers(Json):
    """A number for each of some token ids, such as {"13": -5}."""

    def from_cell(self, cell: object) -> dict[int, float]:
        token_id = Number(Range(0, 2**31 - 1, is_whole=True))
        try:
            # Parquet stores a mapping as a list of pairs.
            pairs = dict(cell) if isinstance(cell, list) else json_object(cell)
            return {int(token_id.from_cell(key)): float(value) for key, value in pairs.items()}
        except (ValueError, TypeError, OverflowError):
            raise ValueError(
                'a JSON object from token ids to numbers, such as {"13": -5}'
            ) from None


def json_object(cell: object) -> dict[str, Any]:
    """Returns a prompt file's cell as a dict, parsing it if it is text. Raises `ValueError` for anything else."""
    value = _parsed(cell)
    if not isinstance(value, dict):
        raise ValueError("a JSON object")
    return value


def _parsed(cell: object) -> object:
    return cell_value(cell) if isinstance(cell, str) else cell


def _are_texts(items: list[Any]) -> bool:
    return all(isinstance(item, str) and item for item in items)


def _decimal(text: str) -> decimal.Decimal | None:
    try:
        number = decimal.Decimal(text)
    except decimal.InvalidOperation:
        return None
    return number if number.is_finite() and number.adjusted() < _MAX_DIGITS else None
