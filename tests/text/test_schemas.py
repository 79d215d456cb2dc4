"""An answer that ends under a strict schema is valid, and a best-effort schema is never refused."""

import json

import pytest

import mcsd_jax as mcsd
from mcsd_jax.text.schemas import json_rule
from tests import walks

NULL = {"type": "null"}
NUMBER = {"type": "number"}
INTEGER = {"type": "integer"}


@pytest.fixture(scope="module")
def compiler():
    return walks.compiler()


def accepted(compiler, constraint, texts):
    start = compiler.compile(constraint, [walks.END]).matcher
    matchers = {text: start.deep_copy() for text in texts}
    return [
        text
        for text, matcher in matchers.items()
        if matcher.consume_tokens(compiler.tokenizer.encode(text)) and matcher.is_accepting()
    ]


def chain(length):
    links = {f"{number}": {"$ref": f"#/$defs/{number + 1}"} for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {f"{length}": NULL}}


def test_random_walks_under_random_schemas_find_no_invalid_answer():
    counts, invalid = walks.check(range(80), walks=3)
    assert invalid == []
    assert counts["answers valid"] > 120


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (
            NUMBER | {"exclusiveMinimum": 0, "maximum": 0.5},
            ["0.5", "0.001"],
            ["0", "0.0", "0." + "0" * 400 + "1"],
        ),
        (NUMBER | {"minimum": -0.5, "exclusiveMaximum": 0}, ["-0.5", "-0.1"], ["0", "-0", "-0.0"]),
        (
            NUMBER | {"exclusiveMinimum": -1, "exclusiveMaximum": 1},
            ["0.9", "-0.99", "0"],
            ["1", "0." + "9" * 20],
        ),
        (NUMBER | {"minimum": 2, "exclusiveMinimum": True, "maximum": 2.5}, ["2.1"], ["2", "2.0"]),
        (INTEGER | {"minimum": 0, "maximum": 2**53 + 3}, ["0", str(9 * 10**15)], [str(2**53 + 4)]),
        (INTEGER | {"exclusiveMinimum": 2**53}, [str(10**17)], [str(2**53)]),
        (
            INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1},
            [str(-9 * 10**18), "7"],
            [str(2**63)],
        ),
        (NUMBER | {"multipleOf": 0.01, "maximum": 1e300}, ["19.99"], ["0.001"]),
        ({"enum": [2**53, 2**60, 0.1, 1e22]}, [str(2**53), str(2**60), "0.1"], [str(2**53 + 1)]),
        ({"properties": {"a": NULL}}, ['{"a": null, "b": 1}'], ['{"\\u0061": 1}']),
        ({"patternProperties": {"^a": NULL}}, ['{"ab": null}'], ['{"\\u0061": 1}']),
        ({"const": "\x01"}, ['"\\u0001"'], ['""']),
        ({"prefixItems": [NULL], "additionalItems": False}, ["[null]"], ["[1]"]),
        ({"items": [NULL], "additionalItems": False}, ["[null]"], ["[1]", "[null, null]"]),
        (
            {"format": "date"},
            ['"2024-02-29"', '"2000-02-29"', '"0001-12-31"'],
            ['"2100-02-29"', '"0000-01-01"'],
        ),
        (
            {"format": "date-time"},
            ['"2023-02-28T23:59:59Z"'],
            ['"2023-02-29T00:00:00Z"', '"2023-01-01T00:00:60Z"'],
        ),
        ({"format": "time"}, ['"10:00:59.5+01:00"'], ['"10:00:60Z"']),
        ({"format": "hostname"}, ['"a.b"'], ['"' + "a." * 130 + 'a"']),
        (
            {
                "$ref": "#/parts/a~1b",
                "parts": {"a/b": NUMBER | {"exclusiveMinimum": 0, "maximum": 0.5}},
            },
            ["0.1"],
            ["0"],
        ),
        (
            {"$ref": "#x", "$defs": {"a": {"$anchor": "x"} | NULL, "unused": {"not": {}}}},
            ["null"],
            ["1"],
        ),
        ({"$id": "urn:a", "type": "array", "items": {"$ref": "#"}}, ["[[], [[]]]"], ["[1]"]),
        (
            {"type": "array", "x-guidance": {"item_separator": r",\s?"}},
            ["[1,2]", "[1,\n2]"],
            ["[1,\u20032]"],
        ),
        (chain(90), ["null"], ["1"]),
    ],
)
def test_a_schema_allows_its_valid_answers_and_no_others(compiler, schema, valid, invalid):
    assert accepted(compiler, {"schema": schema}, valid + invalid) == valid
    assert accepted(compiler, {"grammar": f"start: %json {json.dumps(schema)}"}, invalid) == []


UNENFORCEABLE = [
    (chain(1400), "100 levels"),
    ({"enum": [1234567890123456789, 1]}, "1234567890123456789.*as a string"),
    ({"const": {"id": [2**64 + 1]}}, "as a string"),
    (INTEGER | {"minimum": 2**70}, "minimum"),
    (INTEGER | {"multipleOf": 999983}, "multipleOf"),
    ({"allOf": [{"multipleOf": 9973}, {"multipleOf": 0.000007}]}, "multipleOf"),
    ({"type": "object", "minProperties": 2}, "minProperties"),
    ({"properties": {"a": {"const": "\x01"}}}, "additionalProperties"),
    ({"type": "array", "uniqueItems": True}, "uniqueItems"),
    ({"$ref": "#/missing"}, "names no part"),
    ({"$ref": "#"}, "cannot be enforced"),
    ({"type": "string", "pattern": "(?=a)"}, "cannot be enforced"),
    ({"type": "string", "format": "unheard-of"}, "unheard-of"),
    ({"oneOf": [NUMBER, INTEGER]}, "oneOf"),
    ({"type": "dict"}, "dict"),
    ({"properties": []}, "properties"),
    (INTEGER | {"minimum": 3, "maximum": 2}, "minimum"),
]


@pytest.mark.parametrize(("schema", "cause"), UNENFORCEABLE)
def test_what_cannot_be_enforced_is_refused_by_name_unless_it_is_best_effort(
    compiler, schema, cause
):
    with pytest.raises(mcsd.InputError, match=cause):
        compiler.compile({"schema": schema}, [walks.END])
    with pytest.raises(mcsd.InputError, match=cause):
        compiler.compile({"grammar": f"start: {json_rule(schema)}"}, [walks.END])
    assert compiler.compile({"grammar": f"start: {json_rule(schema, strict=False)}"}, [walks.END])


def test_spacing_cannot_make_an_answer_other_than_json(compiler):
    with pytest.raises(mcsd.InputError, match="item_separator"):
        compiler.compile({"schema": {"x-guidance": {"item_separator": ",|;"}}}, [walks.END])


@pytest.mark.parametrize(
    "rule", [{"uniqueItems": True}, {"maxItems": 2**31 - 1}, {"minItems": 2, "maxItems": 1}]
)
def test_a_best_effort_schema_is_followed_as_far_as_it_can_be(compiler, rule):
    tags = {"type": "array", "items": {"enum": ["x"]}} | rule
    schema = {"type": "object", "properties": {"tags": tags}, "required": ["tags"]}
    grammar = f'start: {json_rule(schema, strict=False)} | "!" {json_rule(NULL)}'
    texts = ['{"tags": ["x", "x"]}', "!null", '{"tags": ["y"]}', "{}", "!1"]
    assert accepted(compiler, {"grammar": grammar}, texts) == texts[:2]


def test_a_grammar_may_spell_the_word_that_begins_a_schema(compiler):
    grammar = 'start: "%json {" /%json {2}/ // %json {\n# %json {'
    assert accepted(compiler, {"grammar": grammar}, ["%json {%json  "])
