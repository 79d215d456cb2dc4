"""A draft with another tokenizer."""

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.draft.convert import as_drafter
from mcsd_jax.draft.translated import NO_COLUMN
from mcsd_jax.models.shrink import is_int8
from mcsd_jax.planning import timers
from mcsd_jax.planning.agreement import estimate_acceptance
from tests import tiny


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    """The target of `folders` with its bytes numbered backwards, and with a context of only 16 tokens."""
    folder = tmp_path_factory.mktemp("mirrored")
    settings = tiny.config(vocab=264, context=16, layers=1, eos_token_id=257)
    order = [*range(255, -1, -1), *range(256, 264)]
    tensors = {
        name: each[order] if len(each) == 264 else each
        for name, each in tiny.params(settings).items()
    }
    tiny.tokenizer(reverse=True).save_pretrained(tiny.write_checkpoint(folder, settings, tensors))
    return folder


@pytest.fixture(scope="module")
def pipeline(folders, mirrored):
    return mcsd.Pipeline.from_pretrained(folders[0], mirrored, translate_draft=True)


def test_tokens_are_matched_by_their_bytes_and_the_others_are_only_read():
    pieces = tiny.byte_fallback_tokenizer()
    letters = tiny.tokenizer()
    target = tiny.Bigram.of(np.ones(272))
    draft = mcsd.translate_draft(
        tiny.Bigram.of(np.ones(258)), target, tokenizer=pieces, draft_tokenizer=letters
    )

    def read_and_proposed(name):
        token = pieces.convert_tokens_to_ids(name)
        return letters.convert_ids_to_tokens(int(draft.inputs[token])), bool(
            draft.columns[token] != NO_COLUMN
        )

    expected = {
        "k": ("k", True),
        "▁": ("Ġ", True),
        "<0xE9>": ("é", True),
        "<0x6B>": ("k", False),  # The target spells this with "k".
        "▁ok": ("k", False),
        "</s>": ("<end>", False),
    }
    assert {name: read_and_proposed(name) for name in expected} == expected
    np.testing.assert_array_equal(
        np.isfinite(mcsd.logits(draft, [[5]])[0, 0]), draft.columns != NO_COLUMN
    )


def test_seed_gives_plain_text_within_and_past_the_drafts_context(folders, mirrored):
    target = mcsd.load_model(folders[0])
    draft = mcsd.translate_draft(mcsd.load_model(mirrored), target)
    settings = {
        "key": jax.random.key(0),
        "verifier": "coupled",
        "max_new_tokens": 24,
        "eos_ids": (),
    }
    plain = mcsd.generate(target, None, [[1, 2, 3]], **settings)
    drafted = mcsd.generate(target, draft, [[1, 2, 3]], tree="1x1x1", **settings)
    np.testing.assert_array_equal(drafted.tokens, plain.tokens)
    assert (drafted.origins[0, :12] != mcsd.Origin.TARGET).sum() >= 8
    assert (drafted.origins[0, 16:] == mcsd.Origin.TARGET).all()


def test_planner_sees_the_agreement_and_can_make_the_draft_cheaper(pipeline):
    drafter = pipeline.planner.drafter
    assert estimate_acceptance(pipeline.target, drafter, pipeline.tokenizer) > 0.9
    assert timers.can_quantize(drafter)
    [cheap] = as_drafter(pipeline.draft).cheaper(8, 100).expander.models
    assert is_int8(cheap.model)
    assert np.isfinite(mcsd.logits(cheap, [[5]])[0, 0]).nonzero()[0].tolist() == list(
        range(156, 256)
    )


def test_update_takes_the_drafts_own_weights(pipeline, mirrored):
    pipeline.update(draft=mcsd.load_model(mirrored))
    assert pipeline.draft.columns[0] == 255


def test_mistakes_are_refused(folders, pipeline):
    for draft in (None, "suffix"):
        with pytest.raises(mcsd.InputError, match="translate_draft is for a draft model"):
            mcsd.Pipeline.from_pretrained(folders[0], draft, translate_draft=True)
    with pytest.raises(mcsd.InputError, match="translated for another tokenizer"):
        mcsd.Pipeline(pipeline.target, pipeline.draft, tiny.tokenizer(reverse=True))
    with pytest.raises(ValueError, match=r"cannot find a tokenizer.*draft_tokenizer="):
        mcsd.translate_draft(tiny.model(), pipeline.target)


@pytest.mark.slow
def test_translated_draft_is_exact(pipeline):
    mcsd.check_drafter(pipeline.draft, pipeline.target)


@pytest.mark.slow
def test_constrained_answer_is_that_of_plain_decoding(pipeline):
    settings = {"regex": "[a-z]{8}", "chat": False, "temperature": 1, "seed": 0}
    drafted = pipeline.generate("Hi", tree="1x1", **settings)
    assert drafted.tokens == pipeline.generate("Hi", tree="none", **settings).tokens
    same_tokenizer = mcsd.Pipeline(pipeline.target, pipeline.target).generate(
        "Hi", tree="1x1", **settings
    )
    assert drafted.stats == same_tokenizer.stats


@pytest.mark.slow
def test_command_takes_the_flag(folders, mirrored, mcsd_command):
    flags = (
        "generate",
        "Hi",
        "--target-model",
        folders[0],
        "--draft-model",
        mirrored,
        "--tree",
        "1x1",
    )
    assert mcsd_command(*flags)[0] == 2
    assert mcsd_command(*flags, "--translate-draft", "--max-new-tokens", 4)[0] == 0
