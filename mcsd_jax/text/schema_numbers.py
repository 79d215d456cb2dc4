"""The numbers of a JSON schema, in forms that llguidance enforces exactly.

llguidance reads every number as a 64-bit float, with an error in the 17th digit, and lets some exclusive bounds be
reached. So each bound becomes an inclusive one that it reads exactly, and that lies on the valid side.
"""

import decimal
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from mcsd_jax.system.errors import InputError

_MAX_EXACT_INTEGER = 2**53
_MAX_BOUND = 9_223_372_036_854_770_000  # llguidance builds its ranges from 64-bit integers.
_MIN_POSITIVE = Decimal("1e-20")
# This caps `multipleOf`, read without its decimal point (0.25 counts as 25), since llguidance's time for each token
# mask grows in proportion to that number.
_MAX_STEP = 10_000
_MAX_STEP_DECIMALS = 6
_SHORT_DECIMALS = 4

# Bounds are rounded down to 15 significant digits, the most that a 64-bit float always preserves.
_DOWNWARD = decimal.Context(prec=15, rounding=decimal.ROUND_FLOOR)


def inclusive_bounds(schema: Mapping[str, Any]) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Rewrites a schema's numeric bounds as inclusive ones that llguidance enforces exactly.

    Returns the new `minimum` and `maximum` keywords, and any further schemas to add under `allOf`.
    """
    keywords: dict[str, float] = {}
    conditions: list[dict[str, Any]] = []
    for name, exclusive_name, sign in (
        ("minimum", "exclusiveMinimum", -1),
        ("maximum", "exclusiveMaximum", 1),
    ):
        # A lower bound is treated as an upper bound on the negated value.
        limits = [(sign * _number(name, schema[name]), False)] if name in schema else []
        exclusive = schema.get(exclusive_name, False)
        if exclusive is True:  # This is how draft 4 writes it.
            limits = [(limit, True) for limit, _ in limits]
        elif exclusive is not False:
            limits.append((sign * _number(exclusive_name, exclusive), True))
        if not limits:
            continue
        is_integer = schema.get("type") == "integer"
        bound = sign * min(
            _at_most(limit, is_exclusive, is_integer) for limit, is_exclusive in limits
        )
        if sign * bound < -_MAX_BOUND:
            raise InputError(
                f"{name} lies outside the 64-bit integers; write such numbers as strings"
            )
        is_moved = bound != schema.get(name)
        if is_moved and sign * bound > 0 and (shorter := _truncations(bound)):
            # Under a maximum of 0.999, llguidance wrongly refuses 0.9 (but allows 0.90), so such numbers are listed.
            conditions.append({"anyOf": [{name: bound}, {"enum": shorter}]})
        else:
            keywords[name] = bound
    return keywords, conditions


def check_constant(number: float) -> None:
    """Raises if llguidance would round this number of an `enum` or a `const`, and so force a different one."""
    is_exact_int64 = isinstance(number, int) and abs(number) < 2**63 and float(number) == number
    if not is_exact_int64 and not _is_read_exactly(number):
        raise InputError(
            f"the number {number!r:.40} in an enum or a const has too many digits; write it as a string"
        )


def checked_step(step: object) -> Decimal:
    """Returns a schema's `multipleOf` as a decimal. Raises unless it is positive and has few enough digits."""
    value = Decimal(repr(_number("multipleOf", step)))
    decimals = _decimals(value)
    if not 0 < value.scaleb(decimals) <= _MAX_STEP or decimals > _MAX_STEP_DECIMALS:
        raise InputError(
            f"multipleOf is {step!r:.40}; it may have {_MAX_STEP_DECIMALS} decimals, and without its point it must be "
            f"1 to {_MAX_STEP:,}"
        )
    return value


def check_common_multiple(steps: set[Decimal]) -> None:
    """Raises if llguidance could overflow 32 bits when it joins these values of `multipleOf` into one."""
    decimals = max(map(_decimals, steps), default=0)
    scaled = [int(step.scaleb(decimals)) for step in steps]
    if len(steps) > 1 and math.lcm(*scaled) * max(scaled) >= 2**32:
        raise InputError(
            "the values of multipleOf have too large a common multiple to be combined; use fewer"
        )


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InputError(f"{name} must be a number, got {value!r:.40}")
    return value


def _decimals(value: Decimal) -> int:
    return max(-int(value.normalize().as_tuple().exponent), 0)


def _at_most(limit: float, is_exclusive: bool, is_integer: bool) -> float:
    """Returns an inclusive upper bound that is close to `limit`, and allows nothing that `limit` forbids."""
    if abs(limit) > _MAX_BOUND:
        return _MAX_BOUND if limit > 0 else -math.inf
    if is_integer:
        limit = math.ceil(limit) - 1 if is_exclusive else math.floor(limit)
        is_exclusive = False
    if not is_exclusive and _is_read_exactly(limit):
        return _plain(Decimal(repr(limit)))
    if limit == 0:
        return float(-_MIN_POSITIVE)
    exact = Decimal(repr(limit))
    bound = _DOWNWARD.plus(exact)
    if bound == exact or not _is_read_exactly(_plain(bound)):
        bound = _DOWNWARD.next_minus(bound)
    return _plain(bound)


def _plain(value: Decimal) -> float:
    """Returns a whole number as an integer, since llguidance would count the 0 of `1.0` as a digit."""
    return int(value) if value == int(value) else float(value)


def _is_read_exactly(number: float) -> bool:
    """Whether llguidance's JSON reader gets exactly this number, with no rounding error."""
    if abs(number) > _MAX_EXACT_INTEGER:
        return abs(number) <= 1e22 and Decimal(repr(float(number))) == Decimal(number)
    # llguidance converts the digits to a float, and then divides by a power of ten. This repeats that arithmetic.
    written = Decimal(repr(number))
    decimals = max(-int(written.as_tuple().exponent), 0)
    return decimals <= 308 and float(int(written.scaleb(decimals))) / float(10**decimals) == number


def _truncations(bound: float) -> list[float]:
    """Returns `bound` cut after each of its first decimals, as 0.9 and 0.99 for 0.999."""
    exact = Decimal(repr(bound))
    places = range(1, min(_decimals(exact), _SHORT_DECIMALS + 1))
    cuts = (float(exact.quantize(Decimal(10) ** -place, decimal.ROUND_DOWN)) for place in places)
    return sorted({cut for cut in cuts if cut and _is_read_exactly(cut)})
