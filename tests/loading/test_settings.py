"""A config's settings are applied in every spelling, or refused by name."""

import math

import pytest

from mcsd_jax import InputError
from mcsd_jax.models.families import describe
from mcsd_jax.models.layers.rotary import Rotary
from tests.fixtures.make_fixtures import CONFIGS

YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
ROTARY_KEYS = (
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "rotary_emb_base",
    "rope_local_base_freq",
)
# Each of these says that the base is 50 and that the scaling is YaRN.
SPELLINGS = {
    "flat": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 50.0, **YARN}},
    "flat, with a null": {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 50.0, **YARN},
        "rope_scaling": None,
    },
    "flat, base outside": {"rope_parameters": {"type": "yarn", **YARN}, "rope_theta": 50.0},
    "old": {"rope_scaling": {"rope_type": "yarn", **YARN}, "rope_theta": 50.0},
    "oldest": {"rope_scaling": {"type": "yarn", **YARN}, "rope_theta": 50.0},
    "oldest, saved again": {
        "rope_parameters": {"rope_type": "default", "type": "yarn", "rope_theta": 50.0, **YARN}
    },
    "added by hand": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
        "rope_scaling": {"type": "yarn", **YARN},
    },
}
ONE_ROTARY = [
    "llama",
    "mistral",
    "mistral-mixed",
    "mixtral",
    "smollm3",
    "qwen2",
    "qwen3",
    "qwen3-moe",
    "qwen3.5",
]
ONE_ROTARY += ["qwen3-next", "gemma2", "gpt-oss", "deepseek-v3", "glm4-moe", "olmo2", "gpt-neox"]


def described(family, **settings):
    return describe(
        {name: value for name, value in CONFIGS[family].items() if name not in ROTARY_KEYS}
        | settings
    )


def rotaries(architecture):
    return [layer.mixer.rotary for layer in architecture.layers if layer.mixer.rotary]


def like(rotary, **settings):
    """Returns the rotary embedding of these settings, for as many channels as `rotary` turns."""
    return Rotary.from_settings(settings, 2 * len(rotary.frequencies), 64)


@pytest.mark.parametrize("family", ONE_ROTARY)
def test_yarn_and_its_base_apply_in_every_spelling(family):
    for name, spelling in SPELLINGS.items():
        found = rotaries(described(family, **spelling))
        assert set(found) == {like(found[0], rope_type="yarn", rope_theta=50.0, **YARN)}, name


@pytest.mark.parametrize(("family", "sliding_base"), [("olmo3", 50.0), ("gemma3", 1e4)])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_flat_scaling_applies_to_the_full_layers_alone(family, sliding_base, spelling):
    sliding, full = rotaries(described(family, **SPELLINGS[spelling]))
    assert full == like(full, rope_type="yarn", rope_theta=50.0, **YARN)
    assert sliding == like(sliding, rope_theta=sliding_base)


def test_olmo_3_keeps_a_flat_scaling_beside_the_defaults_that_a_later_release_saved():
    defaults = {"rope_type": "default", "rope_theta": 5e5}
    flat = {"rope_type": "yarn", "rope_theta": 5e5, **YARN}
    mixed = flat | {"sliding_attention": defaults, "full_attention": defaults}
    sliding, full = rotaries(described("olmo3", rope_parameters=mixed))
    assert (sliding, full) == (like(sliding, **defaults), like(full, **flat))


def test_gpt_neox_reads_the_usual_names_of_its_base_and_of_the_share_that_turns():
    [rotary, _] = rotaries(described("gpt-neox-serial", rope_theta=50.0, partial_rotary_factor=0.5))
    assert rotary == Rotary.from_settings({"rope_theta": 50.0}, 4, 64)


def test_gpt_oss_has_no_scaling_if_its_config_says_null():
    [rotary, _] = rotaries(described("gpt-oss", rope_theta=50.0, rope_scaling=None))
    assert rotary == like(rotary, rope_theta=50.0)


def test_the_gains_that_only_servers_read_are_applied():
    [rotary, _] = rotaries(
        described("qwen3", rope_scaling={"rope_type": "yarn", "attn_factor": 0.5, **YARN})
    )
    assert rotary.gain == pytest.approx(0.5 * (1 + 0.1 * math.log(4)))
    scaling = CONFIGS["phi3-longrope"]["rope_scaling"] | {"short_mscale": 1.25, "long_mscale": 1.5}
    phi = described(
        "phi3-longrope", rope_scaling=scaling | {"long_factor": scaling["short_factor"]}
    )
    assert (rotaries(phi)[0].gain, phi.context_length) == (1.25, 14)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
        ("gemma3", {"layer_types": None, "_sliding_window_pattern": 2}),
    ],
)
def test_a_window_applies_to_the_layers_that_the_config_names(family, settings):
    assert [layer.mixer.window for layer in described(family, **settings).layers] == [4, None]


def test_qwen3_5_follows_norm_topk_prob():
    assert (
        not described("qwen3.5-moe", norm_topk_prob=False).layers[0].feed_forward.experts.normalised
    )


def test_the_context_ends_where_dual_chunk_attention_would_begin():
    assert (
        described(
            "qwen2", dual_chunk_attention_config={"chunk_size": 32, "local_size": 8}
        ).context_length
        == 24
    )


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {"logit_scale": 0.5}, "logit_scale"),
        ("llama", {"rope_traditional": True}, "rope_traditional"),
        ("llama", {"rope_is_neox_style": False}, "rope_is_neox_style"),
        ("llama", {"attention_chunk_size": 8}, "attention_chunk_size"),
        ("llama", {"model_file": "custom.py"}, "model_file"),
        ("llama", {"rope_scaling": {"factor": 2.0}}, "no rope_type"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"factor": 2.0}},
            "no rope_type",
        ),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("qwen2", {"rope_parameters": {"next_years_setting": 2}}, "next_years_setting"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("olmo2", {"sliding_window": 4, "layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("mixtral", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("gemma4", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config sets skip"),
    ],
)
def test_a_setting_that_we_do_not_follow_is_refused_by_name(family, settings, cause):
    with pytest.raises(InputError, match=cause):
        described(family, **settings)
