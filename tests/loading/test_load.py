import json
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import mcsd_jax as mcsd
from tests import tiny
from tests.fixtures.make_fixtures import CONFIGS, TOKENS

CONFIG = tiny.config()
PARAMS = tiny.params(CONFIG)


def assert_holds(model, params):
    found = mcsd.to_params(model)
    assert found.keys() == params.keys()
    assert all(np.array_equal(found[name], params[name]) for name in params)


def write_shards(folder, params, save=save_file, filename="model.safetensors"):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    places = {name: f"part-{index % 2}-{filename}" for index, name in enumerate(params)}
    for shard in set(places.values()):
        save({name: params[name] for name in params if places[name] == shard}, folder / shard)
    (folder / f"{filename}.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def test_split_bfloat16_checkpoint_loads(tmp_path):
    params = {name: array.astype(ml_dtypes.bfloat16) for name, array in PARAMS.items()}
    assert_holds(mcsd.load_model(write_shards(tmp_path, params), dtype="float32"), params)


def test_bare_names_and_old_buffers_load(tmp_path):
    params = {name.removeprefix("model."): array for name, array in PARAMS.items()}
    params["layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(2, np.float32)
    assert_holds(
        mcsd.load_model(tiny.write_checkpoint(tmp_path, CONFIG, params), dtype="float32"), PARAMS
    )


def test_output_layer_of_its_own_is_not_ignored_by_a_tied_config(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, CONFIG | {"tie_word_embeddings": True}, PARAMS)
    assert_holds(mcsd.load_model(folder, dtype="float32"), PARAMS)


def test_any_of_several_end_tokens_ends_a_row(tmp_path):
    tokens, lengths = tiny.prompts([2, 5])
    plain = tiny.greedy_reference(tiny.model(), tokens, lengths, 6).tolist()
    ends = [plain[0][1], plain[1][2]]
    model = mcsd.load_model(
        tiny.write_checkpoint(
            tmp_path, CONFIG | {"eos_token_id": 0}, PARAMS, {"eos_token_id": ends}
        )
    )
    result = mcsd.generate(
        model, model, tokens, lengths=lengths, max_new_tokens=6, tree="1x1", sampling=tiny.GREEDY
    )
    assert model.eos_ids == tuple(ends) and len(set(ends)) == 2
    assert result.lengths.tolist() == [
        min(row.index(end) for end in ends if end in row) + 1 for row in plain
    ]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported; use one of llama"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantization_config.*hqq"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Custom"}}, "own code"),
        (
            {"model_type": "gemma3_text", "use_bidirectional_attention": True},
            "use_bidirectional_attention",
        ),
        ({"num_hidden_layers": 3}, "no tensor 'model.layers.2"),
        ({"num_hidden_layers": 1}, "no place for"),
        ({"intermediate_size": 48}, r"has shape \(32, 16\)"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_config_that_we_cannot_follow_is_refused(tmp_path, settings, cause):
    with pytest.raises(ValueError, match=cause):
        mcsd.load_model(tiny.write_checkpoint(tmp_path, CONFIG | settings, PARAMS))


@pytest.mark.parametrize(
    ("filename", "change", "cause"),
    [
        ("part-1-model.safetensors", None, "cannot find part-1-model.safetensors"),
        ("part-0-model.safetensors", lambda data: data[:-9], "truncated"),
        ("part-0-model.safetensors", lambda data: b"", "truncated"),
        ("config.json", None, "cannot find config.json"),
        ("config.json", lambda data: data[:20], "not valid JSON"),
        (
            "model.safetensors.index.json",
            lambda data: data.replace(b"part-1", b"../part-1"),
            "outside",
        ),
    ],
)
def test_damaged_checkpoint_names_the_file(tmp_path, filename, change, cause):
    path = write_shards(tmp_path, PARAMS) / filename
    path.unlink() if change is None else path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        mcsd.load_model(tmp_path)


def test_integer_weights_are_refused(tmp_path):
    params = PARAMS | {"lm_head.weight": PARAMS["lm_head.weight"].astype(np.int8)}
    with pytest.raises(ValueError, match=r"lm_head\.weight holds int8"):
        mcsd.load_model(tiny.write_checkpoint(tmp_path, CONFIG, params))


def test_auto_map_for_other_classes_is_ignored_and_its_code_never_runs(tmp_path):
    folder = tiny.write_checkpoint(
        tmp_path, CONFIG | {"auto_map": {"AutoModel": "custom.Encoder"}}, PARAMS
    )
    (folder / "custom.py").write_text("raise SystemExit")
    assert_holds(mcsd.load_model(folder, dtype="float32"), PARAMS)


@pytest.mark.parametrize(
    ("scaling", "length"),
    [
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}, 32),
        ({"type": "linear", "factor": 2.0}, 64),
    ],
)
def test_rotary_scaling_stretches_the_context(scaling, length):
    assert tiny.model(model_type="qwen2", context=32, rope_scaling=scaling).context_length == length


def test_params_and_config_keep_the_generation_settings(tmp_path):
    generation = {"eos_token_id": [257, 7], "do_sample": True, "temperature": 0.6}
    loaded = mcsd.load_model(tiny.write_text_model(tmp_path, generation=generation))
    again = mcsd.from_params(loaded.source.config, mcsd.to_params(loaded))
    assert (
        again.eos_ids,
        mcsd.Pipeline(again, None, tiny.tokenizer()).resolver.defaults.sampling.temperature,
    ) == (
        (257, 7),
        0.6,
    )


def test_tokenizer_that_is_only_a_sentencepiece_model_loads_and_is_saved(tmp_path):
    import sentencepiece

    settings = tiny.config(vocab=280)
    folder = tiny.write_checkpoint(tmp_path / "vicuna", settings, tiny.params(settings))
    options = {"model_type": "bpe", "vocab_size": 280, "byte_fallback": True, "minloglevel": 2}
    with (folder / "tokenizer.model").open("wb") as file:
        text = iter(["the sky is blue", "is the sea blue too"] * 9)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=text, model_writer=file, **options
        )
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}'
    )
    expected = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(
        "the 猫 is", add_bos=True
    )
    mcsd.save_model(mcsd.load_model(folder), tmp_path / "saved")
    for name in ("vicuna", "saved"):
        assert mcsd.Pipeline.from_pretrained(tmp_path / name).encode("the 猫 is") == expected


def write_adapter(folder, **settings):
    """Returns the weights that merging should give."""
    expected, factors = dict(PARAMS), {}
    for module in ("model.layers.0.self_attn.v_proj", "model.layers.1.mlp.down_proj"):
        rows, columns = PARAMS[f"{module}.weight"].shape
        down, up = tiny.tensor(module, (2, columns)), tiny.tensor(module, (rows, 2), 1)
        factors |= {
            f"base_model.model.{module}.lora_{name}.weight": each
            for name, each in (("A", down), ("B", up))
        }
        expected[f"{module}.weight"] = PARAMS[f"{module}.weight"] + 4 * (up @ down)
    folder.mkdir(exist_ok=True)
    save_file(factors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 8} | settings
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return expected


@pytest.mark.parametrize("place", ["base", "adapter"])
def test_lora_adapter_is_merged_beside_its_base_or_alone(tmp_path, place):
    base = tiny.write_checkpoint(tmp_path / "base", CONFIG, PARAMS)
    expected = write_adapter(tmp_path / place, base_model_name_or_path=str(base))
    assert_holds(mcsd.load_model(tmp_path / place, dtype="float32"), expected)
    write_adapter(tmp_path / place, base_model_name_or_path=str(base), use_dora=True)
    with pytest.raises(ValueError, match="use_dora"):
        mcsd.load_model(tmp_path / place)


@pytest.mark.parametrize("settings", [{}, {"use_rslora": True, "alpha_pattern": {"c_fc": 3}}])
@pytest.mark.torch
def test_lora_adapter_gives_the_logits_of_peft(tmp_path, settings):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    config = CONFIGS["gpt2"]
    base = AutoModelForCausalLM.from_pretrained(
        tiny.write_checkpoint(tmp_path / "base", config, tiny.params(config))
    )
    options = {
        "r": 2,
        "target_modules": ["c_attn", "c_fc"],
        "fan_in_fan_out": True,
        "init_lora_weights": False,
    }
    adapted = peft.get_peft_model(base, peft.LoraConfig(**options, **settings)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    expected = adapted(torch.from_numpy(TOKENS)).logits.detach().numpy()
    np.testing.assert_allclose(
        mcsd.logits(mcsd.load_model(tmp_path / "adapter"), TOKENS), expected, atol=1e-4
    )


def test_model_too_large_for_the_device_is_refused_with_the_bytes_needed(tmp_path, monkeypatch):
    needed = sum(array.nbytes for array in PARAMS.values())
    monkeypatch.setattr("mcsd_jax.kernels.hardware.free_memory", lambda device: needed - 1)
    folder = tiny.write_checkpoint(tmp_path, CONFIG, PARAMS)
    with pytest.raises(ValueError, match=f"needs {needed:,} bytes"):
        mcsd.load_model(folder, dtype="float32")
    assert (
        sum(leaf.nbytes for leaf in jax.tree.leaves(mcsd.load_model(folder, dtype="bfloat16")))
        == needed // 2
    )


def test_bin_weights_without_the_extra_say_how_to_convert(tmp_path, monkeypatch, mcsd_command):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK")
    with pytest.raises(ValueError, match=r"only PyTorch \.bin.*mcsd-jax\[torch\].*mcsd convert"):
        mcsd.load_model(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    status, _, errors = mcsd_command("convert", tmp_path, tmp_path / "converted")
    assert status == 2 and "mcsd-jax[torch]" in errors


@pytest.mark.torch
@pytest.mark.parametrize(("dtype", "zipped"), [("bfloat16", True), ("float16", False)])
def test_convert_reads_bin_weights(tmp_path, mcsd_command, dtype, zipped):
    torch = pytest.importorskip("torch")
    tensors = {
        name: torch.from_numpy(array).to(getattr(torch, dtype)) for name, array in PARAMS.items()
    }
    write_shards(
        tmp_path,
        tensors,
        lambda part, path: torch.save(part, path, _use_new_zipfile_serialization=zipped),
        "pytorch_model.bin",
    )
    assert mcsd_command("convert", tmp_path, tmp_path / "converted")[0] == 0
    assert_holds(
        mcsd.load_model(tmp_path / "converted", dtype=dtype),
        {n: t.float().numpy() for n, t in tensors.items()},
    )


@pytest.mark.torch
def test_convert_never_runs_pickled_code(tmp_path, mcsd_command):
    torch, evidence = pytest.importorskip("torch"), tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return evidence.touch, ()

    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    torch.save({"weight": Payload()}, tmp_path / "pytorch_model.bin")
    status, _, errors = mcsd_command("convert", tmp_path, tmp_path / "converted")
    assert (status, "pickled code" in errors, evidence.exists()) == (2, True, False)


def test_an_index_adds_files_to_the_single_one_that_it_names(tmp_path):
    own = {name: values for name, values in PARAMS.items() if name != "model.norm.weight"}
    tiny.write_checkpoint(tmp_path, CONFIG, own)
    tiny.save_file(
        {"model.norm.weight": PARAMS["model.norm.weight"]}, tmp_path / "more.safetensors"
    )
    shards = dict.fromkeys(own, "model.safetensors") | {"model.norm.weight": "more.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    tiny.assert_stands_for(mcsd.load_model(tmp_path, dtype="float32"), PARAMS)


def test_an_alpha_pattern_names_a_module_as_the_adapter_does(tmp_path):
    base, module = (
        tiny.write_checkpoint(tmp_path / "base", CONFIG, PARAMS),
        "layers.0.self_attn.q_proj",
    )
    written, down, up = (
        f"model.language_model.{module}",
        tiny.tensor("a", (2, 16)),
        tiny.tensor("b", (16, 2)),
    )
    settings = {
        "peft_type": "LORA",
        "lora_alpha": 2,
        "alpha_pattern": {written: 6},
        "base_model_name_or_path": str(base),
    }
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    factors = {
        f"base_model.model.{written}.lora_{name}.weight": each
        for name, each in {"A": down, "B": up}.items()
    }
    tiny.save_file(factors, tmp_path / "adapter_model.safetensors")
    changed = {f"model.{module}.weight": PARAMS[f"model.{module}.weight"] + 3 * up @ down}
    tiny.assert_stands_for(mcsd.load_model(tmp_path, dtype="float32"), PARAMS | changed, atol=1e-6)
