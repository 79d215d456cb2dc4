"""A constrained answer obeys its constraint, and is the answer of constrained plain decoding."""

import collections
import itertools
import json
import re
import typing

import jsonschema
import numpy as np
import pydantic
import pytest

import mcsd_jax as mcsd
from mcsd_jax.core.constraints import Lookahead
from mcsd_jax.core.processors import Prefix
from mcsd_jax.decode.arguments import make_decoder
from mcsd_jax.decode.constrained import find_masks
from mcsd_jax.engine import batch
from mcsd_jax.kernels.cached_jit import CachedJit
from mcsd_jax.text.grammar_progress import Progress
from mcsd_jax.text.grammars import GrammarCompiler
from mcsd_jax.text.markup import ThinkingMarkup
from mcsd_jax.text.reply import ReplyFormat
from tests import reference, tiny
from tests.marks import slowly, thoroughly


class Booking(pydantic.BaseModel, extra="forbid"):
    room: typing.Literal["single", "double", "café"]
    nights: int = pydantic.Field(ge=3, le=14)
    breakfast: bool


CHOICES = ['say "yes"', "a|b\\c", "鳥\n"]
SHARED = {"temperature": 1, "seed": 0, "max_new_tokens": 70}
REQUESTS = [
    mcsd.Request("Book", schema=Booking, **SHARED),
    mcsd.Request("Hi", **SHARED),
    mcsd.Request("Date", regex=r"\d{4}-(0[1-9]|1[0-2])", top_k=3, **SHARED),
    mcsd.Request("Pick", choices=CHOICES, eos_ids=[0], **SHARED),
    mcsd.Request(
        "Sum", grammar='start: "(" /[0-9]/ ("+" /[0-9]/)? ")"', **SHARED | {"temperature": 0}
    ),
]


@pytest.fixture(scope="module")
def plain(pipeline):
    return pipeline.generate(REQUESTS, batch_size=2, tree="none", draft_forced=False)


def test_each_kind_of_constraint_is_obeyed_and_leaves_other_requests_alone(pipeline, plain):
    Booking.model_validate_json(plain[0].text)
    assert plain[1].tokens == pipeline.generate(REQUESTS[1], tree="none").tokens
    assert re.fullmatch(REQUESTS[2].regex, plain[2].text) and re.fullmatch(
        r"\(\d(\+\d)?\)", plain[4].text
    )
    assert plain[3].text in CHOICES and plain[3].tokens[-1] == 0
    assert [plain[each].finish_reason for each in (0, 2, 3, 4)] == [mcsd.FinishReason.EOS] * 4


@pytest.mark.parametrize(
    "case", ["dynamic", *slowly("no draft", "mesh"), *thoroughly("look-up", "dflash")]
)
@pytest.mark.slow
def test_any_drafter_gives_the_text_of_constrained_plain_decoding_in_fewer_calls(
    pipeline, plain, folders, drafter_folder, case
):
    plan = {"no draft": {"tree": "none"}, "look-up": {"tree": "2x1", "lookup": True}}.get(
        case, {"tree": "dynamic:size=5"}
    )
    if case in ("dflash", "mesh"):
        draft, mesh = (
            (drafter_folder, None)
            if case == "dflash"
            else (folders[1], mcsd.make_mesh(data=2, model=2))
        )
        pipeline = mcsd.Pipeline.from_pretrained(folders[0], draft, dtype="float32", mesh=mesh)
    answers = pipeline.generate(REQUESTS, batch_size=2, **plan)
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in plain]
    assert answers[0].tokens_per_call > 3 and plain[0].tokens_per_call == 1


@pytest.mark.slow
@pytest.mark.parametrize("verifier", ["traversal", *thoroughly("coupled")])
def test_samples_follow_the_target_with_each_step_masked(verifier):
    tokenizer, random = tiny.tokenizer(), np.random.default_rng(0)
    tables = random.dirichlet(np.full(258, 0.8), (2, 258))
    a, b, c = tokenizer.encode("abc")
    expected = {}
    for first, second in itertools.product((a, b, c), (a, b)):
        chances = tables[0, a, first] / tables[0, a, [a, b, c]].sum(), tables[0, first, second]
        expected[first, second, 257] = np.prod(chances) / tables[0, first, [a, b]].sum()
    pipeline = mcsd.Pipeline(*map(tiny.Bigram.of, tables), tokenizer)
    settings = {
        "regex": "[abc][ab]",
        "temperature": 1,
        "seed": 0,
        "tree": "2x2",
        "lookup": True,
        "batch_size": 32,
    }
    answers = pipeline.generate([a], samples=800, verifier=verifier, progress=False, **settings)
    counts = collections.Counter(tuple(answer.tokens) for answer in answers)
    assert counts.keys() <= expected.keys()
    assert (
        reference.fit(np.array([counts[text] for text in expected]), np.array([*expected.values()]))
        > 1e-3
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "cannot be enforced.*uniqueItems"),
        (
            {"schema": {"x-guidance": {"lenient": True}, "not": {"type": "null"}}},
            "cannot be enforced.*not",
        ),
        ({"schema": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be enforced"),
        ({"schema": {"const": float("nan")}}, "cannot be read as JSON"),
        ({"schema": '{"type": "object"}'}, "as a dict"),
        ({"regex": "(?<=a)b"}, "regex cannot be enforced"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"grammar": "start: missing"}, "grammar cannot be enforced"),
        ({"choices": "yes"}, "list of one or more"),
        ({"choices": []}, "list of one or more"),
        ({"choices": ["a"], "regex": "a"}, "one constraint"),
        ({"regex": "a", "eos_ids": []}, "needs an end token"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_refused(pipeline, settings, message):
    with pytest.raises((mcsd.InputError, mcsd.InputTypeError), match=message):
        pipeline.prepare("Hi", **settings)


def test_a_parser_that_fails_ends_only_its_own_request(pipeline, plain, monkeypatch):
    real = Progress.allowed

    def failing(self, path):
        if self.length == 12:
            self._root.allowed = None
        return real(self, path)

    monkeypatch.setattr(Progress, "allowed", failing)
    failed, other = pipeline.generate(REQUESTS[:2], tree="none", draft_forced=False)
    assert (failed.finish_reason, failed.tokens) == (
        mcsd.FinishReason.INVALID,
        plain[0].tokens[:12],
    )
    assert other.tokens == plain[1].tokens


def following(prompt="", may_think=False, **constraint):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template += "<think>"
    grammar = GrammarCompiler(tokenizer, 260, (257,)).compile(constraint, [257])
    format = ReplyFormat(ThinkingMarkup("<think>", "</think>"))
    progress = Progress(grammar, format, format.opening(prompt, may_think=may_think))

    def allowed(text):
        words = progress.allowed(tuple(tokenizer.encode(text)))
        ids = (
            None
            if words is None
            else np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")[:260])
        )
        return None if ids is None else {tokenizer.decode(each) for each in ids}

    return allowed


def test_nodes_below_an_illegal_token_or_an_end_token_are_dead_and_break_nothing():
    allowed = following(regex="ab?")
    assert [allowed(text) for text in ("x", "xa", "a<end>", "a", "")] == [
        None,
        None,
        None,
        {"b", "<end>"},
        {"a"},
    ]


def test_the_constraint_begins_at_the_token_after_thinking_even_inside_a_path():
    opened, optional = (
        following("Hi<think>\n", regex="a"),
        following("Hi", may_think=True, regex="a"),
    )
    assert "x" in opened("hm") and "<end>" not in opened("hm") and opened("hm</think>") == {"a"}
    assert (
        optional("") == {"a", "<think>"}
        and optional("<think>x</think>") == {"a"}
        and optional("a") == {"<end>"}
    )
    assert (
        following("What is <think> for?", regex="a")("")
        == following("<think></think>", regex="a")("")
        == {"a"}
    )


def test_whitespace_is_bounded():
    assert following(schema={"type": "array"})("[1, ").isdisjoint(" \n\t")


def test_a_drafter_is_kept_to_the_forced_tokens_and_to_the_mask_after_them():
    constraint = Spelt({(): [3], (3,): [1], (3, 1): [0, 2]})
    lookahead = Lookahead.of({1: constraint}, batch=2, depth=4, vocab_size=4)
    text = Prefix(None, np.array([5, 9]), None)
    nodes = Prefix(None, text.length[:, None] + np.arange(4), None)
    free, constrained = np.asarray(lookahead.allowed(text, nodes, 4))
    assert free.all()
    assert [np.flatnonzero(each).tolist() for each in constrained] == [
        [3],
        [1],
        [0, 2],
        [0, 1, 2, 3],
    ]


def test_forced_tokens_follow_the_last_legal_node_of_the_leading_path():
    decoder = make_decoder(tiny.Bigram.of(np.ones(4)), None, mcsd.Plan(), max_new_tokens=4)
    constraint = Spelt({(): [1, 2], (2,): [3], (2, 3): [0], (2, 3, 0): [1, 2], (1,): [0, 1]})
    tokens, parents = [0, 3, 2, 1, 0, 1], [-1, 0, 0, 0, 1, 2]
    masks = find_masks(
        decoder, {0: constraint}, np.array([[tokens, parents, [1] * 6]]), forces=True
    )
    assert masks.is_legal.tolist() == [[True, False, True, True, False, False]]
    assert (masks.forced.parent.tolist(), masks.forced.tokens[masks.forced.live].tolist()) == (
        [2],
        [3, 0],
    )
    assert masks.words[0, [0, 2, 3, 6, 7], 0].tolist() == [0b110, 0b1000, 0b11, 0b1, 0b110]


class Spelt(dict):
    """A constraint that lists the tokens which may follow each path."""

    def allowed(self, path):
        return np.array([sum(1 << token for token in self[path])], np.uint32)

    def allows(self, path, token):
        return token in self[path]

    def forced(self, path):
        return [] if len(self[path]) > 1 else [*self[path], *self.forced((*path, *self[path]))]


def test_constrained_rounds_call_nothing_on_the_host_and_so_can_be_kept(
    tmp_path, monkeypatch, pipeline, plain
):
    monkeypatch.setenv("MCSD_CACHE_DIR", str(tmp_path))
    for half in batch._draft, batch._verify:
        monkeypatch.setattr(half, "_programs", {})
    monkeypatch.setattr(CachedJit, "_program", only_for(batch._draft, batch._verify))
    pipeline.generate(REQUESTS[2:4], batch_size=2, tree="none", draft_forced=False)
    assert len(list((tmp_path / "programs").iterdir())) == 2


def only_for(*programs):
    """Keeping any other program would compile it again."""
    find = CachedJit._program
    return lambda kept, *arguments: find(kept, *arguments) if kept in programs else None


def test_command_takes_a_constraint_from_a_flag_or_from_a_row(mcsd_command, folders, tmp_path):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    row = {
        "prompt": "Hi",
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    }
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    flags = "--target-model", folders[0], "--dtype", "float32", "--json"
    by_flag = json.loads(mcsd_command("generate", "Hi", *flags, "--schema", json.dumps(schema))[1])
    by_row = json.loads(mcsd_command("generate", "--prompts", tmp_path / "rows.jsonl", *flags)[1])
    jsonschema.validate(json.loads(by_flag["text"]), schema)
    assert by_row["text"] == by_flag["text"] and by_row["settings"]["schema"] == schema
