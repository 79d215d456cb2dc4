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
    asked = {
        "suppress_tokens": [3],
        "bad_words_ids": [[4], [257]],
        "sequence_bias": [[[5], 1.5]],
        "min_new_tokens": 2,
    }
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
    ],
    ids=str,
)
def test_setting_that_is_not_applied_is_refused_until_the_caller_names_a_sampling(tmp_path, asked):
    folder = tiny.write_text_model(tmp_path, generation=asked)
    with pytest.raises(mcsd.InputError, match=f"asks for {next(iter(asked))}=.*name a temperature"):
        resolved(folder)
    assert resolved(folder, temperature=0)["temperature"] == 0


@pytest.mark.parametrize(
    ("given", "temperature"),
    [
        ({"samples": 3}, 1),
        ({"top_p": 0.9}, 1),
        ({"top_k": [5]}, 1),
        ({"top_p": 1.0}, 0),
        ({"top_p": 0.9, "temperature": 0}, 0),
    ],
)
def test_a_filter_or_several_samples_mean_sampling(pipeline, given, temperature):
    assert pipeline.prepare("Hello", tree="none", **given).settings()["temperature"] == temperature


def test_biases_in_a_tuple_keep_what_the_checkpoint_suppresses(tmp_path):
    folder = tiny.write_text_model(tmp_path, generation={"suppress_tokens": [3]})
    assert resolved(folder, logit_bias=({6: -1},))["logit_bias"] == {"3": "-inf", "6": -1}
