"""Random schemas, and random answers under them. `python -m tests.walks COUNT` checks that many schemas."""

import collections
import functools
import json
import random
import sys
from decimal import Decimal, localcontext

import jsonschema
import numpy as np

from mcsd_jax.system.errors import InputError
from mcsd_jax.text.grammars import GrammarCompiler
from tests import tiny

END = 257
NUMBERS = [
    0,
    0,
    1,
    -1,
    2,
    5,
    10,
    100,
    0.5,
    -0.5,
    0.25,
    0.1,
    1.5,
    2.75,
    -3.2,
    0.001,
    99.99,
    1e-7,
    1e-30,
    0.1 + 0.2,
    1 / 3,
]
NUMBERS += [
    2**31,
    2**53,
    2**53 + 1,
    -(2**53) - 3,
    2**60,
    2**63 - 1,
    -(2**63),
    2**64 - 1,
    1234567890123456789,
    1e15,
    1e23,
]
STEPS = [1, 2, 3, 7, 10, 60, 1000, 0.5, 0.25, 0.1, 0.01, 2.5, 0.3, 0.125]
KEYS = ["a", "b", "ab", "\n", "é"]
FORMATS = ["date", "date", "ipv4", "ipv6", "uuid", "email"]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
# These make the walk meet the ends of ranges, and escapes in keys.
LIKELY_PIECES = [
    "0",
    "9",
    ".",
    "-",
    '"',
    "a",
    "\\u0061",
    "\\u000a",
    "0" * 25,
    "9" * 25,
    "02-29",
    "}",
    "]",
    ",",
]


def compiler():
    return GrammarCompiler(tiny.tokenizer(), 258, (END,))


def random_number(draw):
    return (
        draw.choice(NUMBERS)
        if draw.random() < 0.8
        else round(draw.uniform(-3, 3), draw.randint(0, 17))
    )


def random_value(draw):
    return draw.choice(
        [random_number(draw)] * 6 + [None, True, "a", "\x01", [random_number(draw)], {"a": 1.5}]
    )


def some(draw, chance, **keywords):
    chosen = [pair for pair in keywords.items() if draw.random() < chance]
    return dict(draw.sample(chosen, len(chosen)))


def random_schema(draw, depth=2, kind=None):
    kind = kind or draw.choice(
        ["number"] * 4 + ["enum", "string"] + ["object", "object", "array", "both"] * (depth > 0)
    )
    if kind == "number":
        bounds = some(draw, 0.4, **{name: random_number(draw) for name in BOUNDS})
        return (
            {"type": draw.choice(["number", "integer"])}
            | bounds
            | some(draw, 0.3, multipleOf=draw.choice(STEPS))
        )
    if kind == "enum":
        values = [random_value(draw) for _ in range(draw.randint(1, 3))]
        return draw.choice([{"enum": values}, {"const": values[0]}]) | some(
            draw, 0.2, minimum=0, type="integer"
        )
    if kind == "string":
        rules = some(draw, 0.3, minLength=2, pattern=draw.choice(["^a|b$", "[0-9]", "^..$"]))
        return draw.choice(
            [
                {"type": "string", "format": draw.choice(FORMATS)},
                {"type": "string", "maxLength": 3} | rules,
            ]
        )
    if kind == "both":
        shared = draw.choice(["number", "object", "array", None])
        parts = [random_schema(draw, depth - 1, shared) for _ in range(2)]
        return draw.choice(
            [{name: parts} for name in ("allOf", "anyOf", "oneOf")]
            + [parts[0] | {"anyOf": parts[1:]}]
        )

    def part():
        return random_schema(draw, depth - 1)

    counts = draw.randint(0, 3), draw.randint(0, 3)
    if kind == "array":
        rules = some(
            draw, 0.4, items=part(), prefixItems=[part()], minItems=counts[0], maxItems=counts[1]
        )
        return {"type": "array"} | rules | some(draw, 0.1, additionalItems=False)
    properties = {key: part() for key in draw.sample(KEYS, 2)}
    rules = some(draw, 0.6, properties=properties, required=draw.sample(KEYS, draw.randint(0, 2)))
    rules |= some(draw, 0.5, additionalProperties=draw.choice([False, part()]))
    rules |= some(
        draw,
        0.2,
        patternProperties={"^a": part()},
        minProperties=counts[0],
        maxProperties=counts[1],
    )
    return {"type": "object"} | rules


def random_answer(grammar, draw, max_tokens=120):
    """Returns a text that ends under the grammar, or None if the walk takes too long."""
    tokenizer = grammar.compiler.tokenizer
    matcher = grammar.matcher.deep_copy()
    tokens = []
    piece = []
    while len(tokens) < max_tokens:
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error()
        if not piece or not mask[piece[0]]:
            if mask[END] and (draw.random() < 0.3 or mask.sum() == 1):
                return tokenizer.decode(tokens)
            likely = [each for each in _likely_tokens(tokenizer) if mask[each[0]]]
            others = np.flatnonzero(mask[:END]).tolist()
            piece = (
                list(draw.choice(likely))
                if likely and draw.random() < 0.7
                else [draw.choice(others)]
            )
        tokens.append(piece.pop(0))
        matcher.consume_token(tokens[-1])
    return None


@functools.cache
def _likely_tokens(tokenizer):
    return [tokenizer.encode(piece) for piece in LIKELY_PIECES]


def is_valid(text, schema):
    """Judges an answer with exact decimals, and also with floats unless a `multipleOf` has no exact float."""
    written = json.dumps(schema)
    has_inexact_step = any(f'"multipleOf": {step}' in written for step in (0.1, 0.01, 0.3))
    for parse_float in [_exact] if has_inexact_step else [_exact, float]:
        validator = jsonschema.Draft202012Validator(
            json.loads(written, parse_float=parse_float), format_checker=jsonschema.FormatChecker()
        )
        with localcontext(prec=400):
            if not validator.is_valid(json.loads(text, parse_float=parse_float)):
                return False
    return True


def _exact(text):
    has_huge_exponent = len(text.lower().partition("e")[2]) > 3
    return float(text) if has_huge_exponent else Decimal(text)


def check(seeds, walks=6):
    """Returns how many schemas and answers had each outcome, and the invalid answers with their schemas."""
    grammars = compiler()
    counts = collections.Counter()
    invalid = []
    for seed in seeds:
        draw = random.Random(seed)
        schema = random_schema(draw)
        try:
            grammar = grammars.compile({"schema": schema}, [END])
        except InputError:
            counts["schemas refused"] += 1
            continue
        counts["schemas accepted"] += 1
        for _ in range(walks):
            if (text := random_answer(grammar, draw)) is None:
                counts["answers unfinished"] += 1
            elif is_valid(text, schema):
                counts["answers valid"] += 1
            else:
                counts["answers invalid"] += 1
                invalid.append((schema, text))
    return counts, invalid


if __name__ == "__main__":
    counts, invalid = check(range(int(sys.argv[1])))
    print(*invalid[:20], dict(counts), sep="\n")
    sys.exit(bool(invalid))
