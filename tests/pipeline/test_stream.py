import collections
import re

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.text.terminal import printable
from tests import tiny
from tests.marks import slowly

TEXT = "abc€dé.XYZ!"  # no byte repeats, so that a bigram model can recite it


@pytest.fixture(scope="module")
def reciter():
    """Answers the prompt "#" with `TEXT`, a byte a token and three tokens a round. "XY" is one token too."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["XY"])
    return tiny.reciting(tokenizer.encode(f"#{TEXT}<end>"), tokenizer, 264)


SETTINGS = {"chat": False, "tree": "1x1", "eos_ids": [257], "seed": 0}


def test_pieces_join_to_the_text_with_no_broken_character(reciter):
    stream = reciter.stream("#", **SETTINGS)
    assert list(stream) == ["abc", "€", "dé", ".XYZ", "!"]
    assert stream.answer == reciter.generate("#", **SETTINGS)
    stream = reciter.stream("a", **SETTINGS)  # now the rounds end inside the characters
    assert list(stream) == ["bc", "€d", "é.", "XYZ!"]


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [(["c€d"], "ab", 7), ([".X"], "abc€dé", 11), (["bc", "ab"], "", 2), (["€x", "!?"], TEXT, 14)],
)
def test_text_ends_before_a_stop_string_and_never_shows_part_of_it(reciter, stop, text, tokens):
    stream = reciter.stream("#", stop=stop, **SETTINGS)
    assert "".join(stream) == stream.answer.text == text
    assert len(stream.answer.tokens) == tokens
    assert stream.answer.finish_reason.name == ("EOS" if text == TEXT else "STOP")


@pytest.mark.parametrize("stop", [[], ["€x", "cd"], ["é"]])
def test_each_token_comes_with_its_origin(reciter, stop):
    pieces = list(reciter.stream("#", stop=stop, **SETTINGS).with_origins())
    by_character = [
        (character, origin is mcsd.Origin.TARGET) for piece, origin in pieces for character in piece
    ]
    expected = [(character, character in "c€éZ") for character in TEXT]
    assert by_character == expected[: 5 if stop == ["é"] else None]


@pytest.mark.parametrize(
    "settings", [{"stop": "Z"}, *slowly({"max_new_tokens": 200}, {"tail_rows": 1})], ids=str
)
@pytest.mark.slow
def test_warm_up_compiles_every_program_that_a_job_runs(reciter, compilations, settings):
    job = reciter.prepare(["#", "a#" * 240], **SETTINGS | settings)
    assert job.warm_up(measure=True) > 0
    compilations.clear()
    assert [answer.text for answer in job.answers()] == [
        TEXT.split(settings.get("stop", "?"))[0]
    ] * 2
    assert not compilations


def test_origins_tell_first_candidates_from_later_ones():
    target = tiny.Bigram.of(np.eye(3)[[1, 2, 0]])
    draft = tiny.Bigram.of([[0.1, 0.6, 0.3], [0.6, 0.1, 0.3], [0.1, 0.6, 0.3]])
    result = mcsd.generate(
        target, draft, [[0]], max_new_tokens=4, tree="2x2x2", sampling=tiny.GREEDY, eos_ids=[0]
    )
    origin = mcsd.Origin
    assert result.origins[0].tolist() == [
        origin.FIRST_CANDIDATE,
        origin.LATER_CANDIDATE,
        origin.TARGET,
        -1,
    ]


def test_bytes_that_end_the_prompt_spoil_no_character_of_the_answer():
    tokenizer = tiny.byte_fallback_tokenizer()
    answer = tokenizer.convert_tokens_to_ids(["<0x0A>", "<0xE7>", "<0x8C>", "<0xAB>", "ok", "</s>"])
    pipeline = tiny.reciting([tokenizer.encode("犬鳥")[-1], *answer], tokenizer)
    stream = pipeline.stream("犬鳥", chat=False, tree="1x1")
    assert ("".join(stream), stream.answer.text, stream.answer.tokens) == (
        "\n猫ok",
        "\n猫ok",
        answer,
    )


def test_special_tokens_end_a_turn_stop_an_answer_and_may_be_kept():
    tokenizer = tiny.byte_fallback_tokenizer()
    tokens = tokenizer.convert_tokens_to_ids(["o", "k", "<s>", "ok", "<turn>", "▁ok", "</s>"])
    pipeline = tiny.reciting(tokens, tokenizer)  # whose models name no end token

    def answer(prompt=tokens[:1], **settings):
        got = pipeline.generate(prompt, tree="1x1", **settings)
        return got.text, len(got.tokens), got.finish_reason.name

    assert (answer(), answer(tokens[5:6])) == (("kok", 4, "EOS"), ("", 1, "EOS"))
    assert answer(skip_special_tokens=False) == ("k<s>ok<turn>", 4, "EOS")
    assert (answer(stop="<s>"), answer(stop="k<s>o")) == (("k", 2, "STOP"), ("", 3, "STOP"))
    assert (answer(stop="ko"), answer(stop="s>")) == (("", 3, "STOP"), ("kok", 4, "EOS"))


def test_rows_of_a_batch_stop_separately(reciter):
    answers = reciter.generate(["#", "d", "Z"], stop=["b", "Y"], **SETTINGS)
    assert [(answer.text, answer.stats.rounds) for answer in answers] == [
        ("a", 1),
        ("é.X", 2),
        ("!", 1),
    ]


def test_stream_that_is_left_keeps_what_was_produced(reciter):
    stream = reciter.stream("#", **SETTINGS)
    assert (next(stream), stream.answer.text, stream.answer.finish_reason) == (
        "abc",
        "abc",
        mcsd.FinishReason.STOP,
    )


def test_command_streams_the_same_text(mcsd_command, folders, pipeline):
    models = "--target-model", folders[0], "--draft-model", folders[1], "--dtype", "float32"
    _, out, _ = mcsd_command(
        "generate", "Hello", "--stream", "--temperature", 1, "--seed", 1, *models
    )
    assert out == printable(pipeline.generate("Hello", temperature=1, seed=1).text) + "\n"
    _, coloured, _ = mcsd_command(
        "generate", "Hello", "--colour", "--temperature", 1, "--seed", 1, *models
    )
    assert re.sub(r"\x1b\[\d+m", "", coloured) == out and {"32", "35", "39"} <= set(
        re.findall(r"\x1b\[(\d+)m", coloured)
    )


def test_ctrl_c_keeps_the_text_shown_and_the_rows_written(
    mcsd_command, folders, pipeline, tmp_path, monkeypatch
):
    step, steps = mcsd.Engine.step, collections.Counter()

    def interrupted(engine, **options):
        steps[engine] += 1
        if len(steps) == 2 and steps[engine] == 4:
            raise KeyboardInterrupt
        return step(engine, **options)

    monkeypatch.setattr(mcsd.Engine, "step", interrupted)
    models = "--target-model", folders[0], "--draft-model", folders[1], "--dtype", "float32"
    status, out, errors = mcsd_command(
        "generate", "One", "Two", "--stream", "--out", tmp_path / "out.jsonl", *models
    )
    whole = "\n\n".join(printable(pipeline.generate(prompt).text) for prompt in ("One", "Two"))
    assert (
        status,
        errors.endswith("interrupted\n"),
        (tmp_path / "out.jsonl").read_text().count("\n"),
    ) == (
        130,
        True,
        1,
    )
    assert whole.startswith(out) and len(printable(pipeline.generate("One").text)) < len(out) < len(
        whole
    )


def test_ctrl_c_stops_one_long_answer_that_is_not_streamed(mcsd_command, folders, monkeypatch):
    step, lengths = mcsd.Engine.step, []

    def interrupted(engine, **options):
        """Python sees a Ctrl-C only once a compiled program has returned, and so between two steps."""
        step(engine, **options)
        lengths.append(len(engine.answer_so_far(0).tokens))
        raise KeyboardInterrupt

    monkeypatch.setattr(mcsd.Engine, "step", interrupted)
    flags = "--target-model", folders[0], "--max-new-tokens", 300, "--min-new-tokens", 300
    assert mcsd_command("generate", "One", *flags)[0] == 130 and 1 <= lengths[0] <= 16


@pytest.mark.slow
def test_streaming_on_an_explicit_mesh_gives_the_single_device_tokens(folders, pipeline):
    if jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    sharded = mcsd.Pipeline.from_pretrained(
        *folders, dtype="float32", mesh=jax.make_mesh((2, 2), ("data", "model"))
    )
    settings = {
        "temperature": 1,
        "seed": 0,
        "max_new_tokens": 12,
        "plan": pipeline.prepare(["Hi"]).plan,
    }
    stream = sharded.stream("Hi", **settings)
    assert "".join(stream) == pipeline.generate("Hi", **settings).text


def test_an_answer_that_is_read_twice_counts_once(pipeline, monkeypatch):
    counted = []
    monkeypatch.setattr(pipeline.planner.drafter_warnings, "after_answering", counted.append)
    list(stream := pipeline.stream("Hi", max_new_tokens=4))
    assert stream.answer.tokens == stream.answer.tokens and len(counted) == 1
