"""End tokens that only the tokenizer or its chat template names belong to the loaded model."""

import json

import pytest
import transformers

import mcsd_jax as mcsd
from mcsd_jax.loading.end_tokens import with_end_tokens
from tests import tiny

EOS, TURN = 2, 265  # of `tiny.byte_fallback_tokenizer`


def write(folder, generation=None, **settings):
    config = tiny.config(vocab=272, layers=1, eos_token_id=7, **settings)
    tiny.byte_fallback_tokenizer().save_pretrained(
        tiny.write_checkpoint(folder, config, tiny.params(config), generation)
    )
    return folder


@pytest.mark.parametrize("generation", [None, {"eos_token_id": 7}, {"do_sample": True}])
def test_end_tokens_survive_from_params_and_a_save_without_the_tokenizer(tmp_path, generation):
    model = mcsd.load_model(write(tmp_path / "model", generation))
    rebuilt = mcsd.from_params(model.source.config, mcsd.to_params(model))
    mcsd.save_model(rebuilt, tmp_path / "saved", format="safetensors")
    assert (
        model.eos_ids
        == rebuilt.eos_ids
        == mcsd.load_model(tmp_path / "saved").eos_ids
        == (7, EOS, TURN)
    )


@pytest.mark.slow
def test_generate_stops_at_the_end_of_a_turn(tmp_path):
    model, sampling = (
        mcsd.load_model(write(tmp_path)),
        mcsd.Sampling(temperature=0, logit_bias={TURN: 99}),
    )
    assert mcsd.generate(
        model, None, [[5]], max_new_tokens=3, sampling=sampling
    ).lengths.tolist() == [1]


def test_new_end_tokens_do_not_hide_the_defaults_of_an_older_config(tmp_path):
    model = mcsd.load_model(write(tmp_path, do_sample=True, temperature=0.5))
    assert (
        TURN in model.eos_ids and mcsd.Pipeline(model).resolver.defaults.sampling.temperature == 0.5
    )


def test_model_is_copied_only_if_it_is_ours_and_gains_a_token_of_its_vocabulary():
    tokenizer, model, own = (
        tiny.byte_fallback_tokenizer(),
        tiny.model(eos_token_id=7),
        tiny.Bigram.of([1.0] * 272),
    )
    copy = with_end_tokens(model, tokenizer)
    assert (model.eos_ids, model.source.eos_ids, copy.eos_ids) == ((7,), (7,), (7, EOS))
    assert with_end_tokens(copy, tokenizer) is copy and with_end_tokens(own, tokenizer) is own


def test_a_pipeline_reads_its_tokenizer_once_and_shares_it_with_no_other(tmp_path, monkeypatch):
    folder, loads, real = write(tmp_path), [], transformers.AutoTokenizer.from_pretrained
    monkeypatch.setattr(
        transformers.AutoTokenizer,
        "from_pretrained",
        lambda *a, **k: loads.append(a) or real(*a, **k),
    )
    first = mcsd.Pipeline(mcsd.load_model(folder))
    assert len(loads) == 1
    assert (
        mcsd.Pipeline.from_pretrained(folder).tokenizer is not first.tokenizer and len(loads) == 2
    )


def test_a_template_that_was_edited_after_loading_is_read_again(tmp_path):
    model = mcsd.load_model(write(tmp_path))
    (tmp_path / "chat_template.jinja").write_text("edited")
    assert mcsd.Pipeline(model).tokenizer.chat_template == "edited"


def test_a_tokenizer_with_its_own_code_is_left_out_and_a_damaged_one_is_refused(tmp_path):
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (write(tmp_path / "own") / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "own" / "tokenizer.json").unlink()
    assert mcsd.load_model(tmp_path / "own").eos_ids == (7,)
    (write(tmp_path / "damaged") / "tokenizer.json").write_text("{")
    with pytest.raises(mcsd.InputError, match="cannot load the tokenizer"):
        mcsd.load_model(tmp_path / "damaged")
