"""LoRA adapters against PEFT's own logits, and the refusals of those that cannot be merged."""

import json

import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import families, tiny
from tests.fixtures.make_fixtures import CONFIGS, TOKENS

UNTIED, TIED = "llama", "llama-linear-tied"
QUERY, TABLES = ["q_proj"], ["embed_tokens", "lm_head"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ADDED = 3

# Each case has a base, the options of its LoraConfig, and the number of tokens that are added to the base.
CASES = {
    "experts": ("qwen3-moe", {"target_parameters": STACKS, "alpha_pattern": {"down_proj": 3}}, 0),
    "one stack of experts": ("mixtral", {"target_parameters": STACKS[:1], "use_rslora": True}, 0),
    "experts by their old names": (
        "qwen3-moe",
        {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]},
        0,
    ),
    "router": (
        "mixtral",
        {"target_parameters": ["gate.weight"], "alpha_pattern": {"gate.weight": 3}},
        0,
    ),
    "experts in a multimodal base": ("qwen3.5-moe-wrapped", {"target_parameters": STACKS}, 0),
    "experts of Gemma 4": ("gemma4-moe", {"target_parameters": STACKS}, 0),
    "transposed experts": ("gpt-oss", {"target_parameters": STACKS}, 0),
    "latent attention": ("deepseek-v3", {"target_modules": ["q_b_proj", "kv_b_proj"]}, 0),
    "interleaved heads": ("gpt-neox", {"target_modules": ["query_key_value"]}, ADDED),
    "every linear layer": (
        "qwen3.5",
        {"target_modules": "all-linear", "rank_pattern": {"up_proj": 3}},
        0,
    ),
    "full names in alpha_pattern": (
        "gemma3-wrapped",
        {"alpha_pattern": {"model.language_model.layers.0.self_attn.q_proj": 30}},
        0,
    ),
    "DoRA": (UNTIED, {"target_modules": [*QUERY, "down_proj", *TABLES], "use_dora": True}, 0),
    "DoRA on GPT-2": (
        "gpt2",
        {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_dora": True},
        0,
    ),
    "biases": ("qwen2", {"bias": "all", "lora_bias": True}, 0),
    "norms trained whole": (UNTIED, {"modules_to_save": ["norm"]}, 0),
    "scaled embedding": ("gemma2", {"target_modules": ["embed_tokens"]}, 0),
    "embedding that stays tied": (
        TIED,
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        0,
    ),
    "copy that stays tied": (
        TIED,
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        ADDED,
    ),
    "other rows in each table": (
        TIED,
        {"trainable_token_indices": {"embed_tokens": [5, 1], "lm_head": [2]}},
        0,
    ),
    "smaller vocabulary": (TIED, {}, -2),
    "added tokens of GPT-2": (
        "gpt2",
        {"target_modules": ["c_fc", "wte"], "fan_in_fan_out": True},
        ADDED,
    ),
    "added tokens in a multimodal base": ("qwen3.5-wrapped", {"modules_to_save": TABLES}, ADDED),
} | {
    f"added tokens, {name}, {base}": (base, options, ADDED)
    for base in (UNTIED, TIED)
    for name, options in {
        "frozen": {},
        "both tables whole": {"modules_to_save": TABLES},
        "embedding whole": {"modules_to_save": TABLES[:1]},
        "output layer whole": {"modules_to_save": TABLES[1:]},
        "factors on both tables": {"target_modules": TABLES},
        "their rows": {"trainable_token_indices": [25, 3, 24]},
    }.items()
}


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_adapter_gives_the_logits_of_peft(case, tmp_path):
    import peft
    import torch
    import transformers

    name, options, added = CASES[case]
    folder = tiny.write_checkpoint(tmp_path / "base", CONFIGS[name], families.tensors(name))
    loader = (
        transformers.AutoModelForImageTextToText
        if "wrapped" in name
        else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    base = loader.from_pretrained(folder, dtype=torch.float32)
    vocab = base.config.get_text_config().vocab_size + added
    if added:
        base.resize_token_embeddings(vocab, mean_resizing=False)
    adapted = peft.get_peft_model(
        base, peft.LoraConfig(**{"r": 2, "target_modules": QUERY} | options)
    ).eval()
    tokens = np.concatenate([TOKENS % vocab, np.full((len(TOKENS), 1), vocab - 2)], axis=1)
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
        expected = adapted(input_ids=torch.from_numpy(tokens)).logits.numpy()
    adapted.save_pretrained(tmp_path / "adapter")
    found = mcsd.logits(mcsd.load_model(tmp_path / "adapter", dtype="float32"), tokens)
    np.testing.assert_allclose(found, expected, atol=3e-4)


def write(folder, config, tensors, **settings):
    base = tiny.write_checkpoint(folder / "base", config, tiny.params(config))
    settings = {
        "peft_type": "LORA",
        "lora_alpha": 2,
        "base_model_name_or_path": str(base),
    } | settings
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    stored = {
        f"base_model.model.{name}": tiny.tensor(name, shape, 1) for name, shape in tensors.items()
    }
    tiny.save_file(stored, folder / "adapter_model.safetensors")
    return [*stored.values()]


@pytest.mark.parametrize(
    ("version", "width"), [("0.18.1", 16), ("0.18.1", 12), (None, 16), ("0.19.0", 16)]
)
def test_experts_are_read_as_the_version_of_peft_that_wrote_them_laid_them_out(
    version, width, tmp_path
):
    config, experts = (
        CONFIGS["qwen3-moe"] | {"moe_intermediate_size": width},
        "model.layers.1.mlp.experts",
    )
    params = tiny.params(config)
    count, is_early = len(params[f"{experts}.down_proj"]), version != "0.19.0"
    inputs, outputs = (16, width) if is_early else (width, 16)
    shapes = {
        f"{experts}.lora_A.weight": (count * 2, inputs),
        f"{experts}.lora_B.weight": (outputs, 2 * count),
    }
    down, up = write(tmp_path, config, shapes, target_parameters=STACKS[1:], peft_version=version)
    change = np.einsum(
        "ore,eri->eoi", up.reshape(outputs, 2, count), down.reshape(count, 2, inputs)
    )
    params[f"{experts}.down_proj"] += change.swapaxes(1, 2) if is_early else change
    tiny.assert_stands_for(mcsd.load_model(tmp_path, dtype="float32"), params, atol=1e-6)


def test_added_tokens_grow_the_vocabulary_of_a_tied_base(tmp_path):
    [table] = write(
        tmp_path, tiny.config(tie_word_embeddings=True), {"model.embed_tokens.weight": (19, 16)}
    )
    model = mcsd.load_model(tmp_path, dtype="float32")
    assert model.vocab_size == 19 and model.architecture.tied_embeddings
    np.testing.assert_array_equal(mcsd.to_params(model)["model.embed_tokens.weight"], table)


MODULE = "model.layers.0.self_attn.q_proj"
FACTORS = {f"{MODULE}.lora_A.weight": (2, 16), f"{MODULE}.lora_B.weight": (16, 2)}
ROWS = {"model.embed_tokens.token_adapter.trainable_tokens_delta": (1, 16)}


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_next_years_variant": True}, FACTORS, "use_next_years_variant True"),
        ({"arrow_config": {"top_k": 2}}, FACTORS, "arrow_config"),
        ({"alora_invocation_tokens": [1]}, FACTORS, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, FACTORS, "init_lora_weights 'pissa'"),
        ({"peft_type": "IA3"}, FACTORS, "peft_type 'IA3'"),
        ({"lora_alpha": "8"}, FACTORS, "has a bad value"),
        ({"alpha_pattern": {"(": 1}}, FACTORS, "has a bad value"),
        (
            {"lora_bias": True},
            FACTORS | {f"{MODULE}.lora_B.bias": (16,)},
            "lora_bias needs .*q_proj.bias",
        ),
        (
            {},
            FACTORS | {f"{MODULE}.lora_magnitude_vector": (16,)},
            "lora_magnitude_vector', which is no part",
        ),
        ({}, FACTORS | {f"{MODULE}.lora_B.weight": (16, 3)}, "do not fit"),
        ({}, {"model.embed_tokens.weight": (19, 16)}, "'lm_head.weight' has 16 rows for 19 tokens"),
        ({"trainable_token_indices": [17]}, ROWS, "names token 17.*save_embedding_layers"),
    ],
)
def test_adapter_that_cannot_be_merged_is_refused_by_name(settings, tensors, message, tmp_path):
    write(tmp_path, tiny.config(), tensors, **settings)
    with pytest.raises(mcsd.InputError, match=message):
        mcsd.load_model(tmp_path)
