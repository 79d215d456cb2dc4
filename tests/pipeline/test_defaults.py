import warnings

import pytest

import mcsd_jax as mcsd
from tests import tiny


def resolved(folder, **settings):
    return mcsd.Pipeline.from_pretrained(folder).prepare("Hello", **settings).settings()


def test_settings_not_given_come_from_the_generation_config(tmp_path, pipeline):
    asked = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
    folder = tiny.write_text_model(tmp_path, generation=asked | {"do_sample": True})
    assert resolved(folder, top_p=0.5).items() >= (asked | {"top_p": 0.5, "top_k": 0}).items()
    assert pipeline.prepare(["Hello"]).settings()["temperature"] == 0


@pytest.mark.parametrize("in_config", [False, True])
def test_tokens_that_the_checkpoint_rules_out_stay_out(tmp_path, in_config):
    asked = {"suppress_tokens": [3], "bad_words_ids": [[4], [257]], "sequence_bias": [[[5], 1.5]], "min_new_tokens": 2}
    asked |= {"stop_strings": ["END"], "num_beams": 1, "use_cache": False}
    folder = tiny.write_text_model(tmp_path, **(asked if in_config else {"generation": asked}))
    with warnings.catch_warnings(action="error", category=UserWarning):
        settings = resolved(folder, logit_bias={5: 2, 6: -1})
    assert (settings["min_new_tokens"], settings["stop"]) == (2, ["END"])
    assert settings["logit_bias"] == {"3": "-inf", "4": "-inf", "5": 2, "6": -1}


@pytest.mark.parametrize(
    "asked",
    [
        {"num_beams": 4},
        {"bad_words_ids": [[4, 5]]},
        {"no_repeat_ngram_size": 3},
        {"typical_p": 0.9},
        {"forced_bos_token_id": 0},
        {"begin_suppress_tokens": [3]},
        {"max_new_tokens": 2048},
    ],
    ids=str,
)
def test_setting_that_is_not_applied_is_named(tmp_path, asked):
    with pytest.warns(UserWarning, match=f"asks for {next(iter(asked))}=.*not applied"):
        resolved(tiny.write_text_model(tmp_path, generation=asked))
