"""When an automatic plan drafts from the request's own text."""

import pytest

import mcsd_jax as mcsd
from mcsd_jax.planning import own_text
from tests import tiny

PROMPT = [5, 6, 7, 8, 9] * 4


@pytest.fixture
def any_size(kernels, monkeypatch):
    monkeypatch.setattr(own_text, "_MIN_BYTES_PER_TOKEN", 1)


def test_a_small_model_is_decoded_plainly():
    assert not own_text.lookup_pays(tiny.model())


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    ("settings", "pays"),
    [
        ({}, True),
        ({"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}, False),
        ({"mlp_bias": True}, False),  # Padding is then no longer free.
    ],
)
def test_look_up_needs_guesses_that_cost_little(settings, pays):
    assert own_text.lookup_pays(tiny.model(**settings)) == pays


@pytest.mark.usefixtures("any_size")
def test_with_no_draft_the_default_looks_up_and_writes_the_text_of_plain_decoding(pipeline):
    pipe = mcsd.Pipeline(pipeline.target, tokenizer=pipeline.tokenizer)
    settings = {
        "max_new_tokens": 12,
        "min_new_tokens": 12,
        "logit_bias": {5: 8.0, 6: 8.0},
        "temperature": 1.0,
        "seed": 3,
    }
    automatic, plain = (
        pipe.generate(PROMPT, **settings),
        pipe.generate(PROMPT, tree="none", **settings),
    )

    assert automatic.plan.lookup and automatic.stats.drafted > 0
    assert (str(plain.plan), plain.stats.drafted) == ("plain decoding", 0)
    assert automatic.tokens == plain.tokens
    assert str(pipe.prepare(PROMPT, plan=automatic.plan, tree="none").plan) == "plain decoding"
    assert pipe.generate([PROMPT, PROMPT[:7]], **settings)[0].tokens == plain.tokens


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("has_draft", [False, True])
@pytest.mark.parametrize(
    ("settings", "looks_up"),
    [
        ({}, True),
        ({"tree": "auto"}, True),
        ({"verifier": "traversal"}, False),
        ({"tree_attention": False}, False),
    ],
)
def test_look_up_comes_only_with_a_plan_that_is_left_to_us(pipeline, has_draft, settings, looks_up):
    pipe = mcsd.Pipeline(pipeline.target, pipeline.draft if has_draft else None, pipeline.tokenizer)
    assert pipe.prepare(PROMPT, **settings).plan.lookup == looks_up
