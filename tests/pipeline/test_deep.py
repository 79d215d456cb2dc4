"""The defaults, on models with several layers. CI also runs this with the compiler's default settings."""

import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import tiny

PROMPTS = ["Hi", "A prompt that is long enough for several chunks"]


def test_default_plan_gives_the_greedy_text_in_a_batch_and_as_a_stream(deep_pipeline):
    answers = deep_pipeline.generate(PROMPTS, max_new_tokens=20, eos_ids=[])
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        tokens = np.resize(deep_pipeline.encode(prompt), (1, 64))
        expected = tiny.greedy_reference(
            deep_pipeline.target, tokens, np.array([len(deep_pipeline.encode(prompt))]), 20
        )
        assert (
            answer.tokens == expected[0].tolist()
            and answer.plan.int8_draft
            and answer.tokens_per_call > 1.3
        )
    assert (
        "".join(deep_pipeline.stream(PROMPTS[1], max_new_tokens=20, eos_ids=[])) == answers[1].text
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_sampled_answer_has_the_logprobs_of_one_causal_pass(deep_pipeline, dtype, tolerance):
    pair = (deep_pipeline.target, deep_pipeline.draft)
    models = [
        mcsd.from_params(model.source.config, mcsd.to_params(model), dtype=dtype) for model in pair
    ]
    pipeline = mcsd.Pipeline(*models, deep_pipeline.tokenizer)
    answer = pipeline.generate(
        PROMPTS[1], max_new_tokens=20, temperature=1, top_p=0.9, seed=0, eos_ids=[]
    )
    expected = mcsd.logprobs(pipeline.target, [pipeline.encode(PROMPTS[1]) + answer.tokens])[
        0, -20:
    ]
    np.testing.assert_allclose(answer.logprobs, expected, atol=tolerance)
