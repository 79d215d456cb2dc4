"""Reading drafters' files, the mistakes that other libraries made with them included."""

import json

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import drafters, families, tiny

IDS = "eagle_aux_hidden_state_layer_ids"
SPECFORGE, ZLAB, DSPARK = "eagle3, SpecForge", "dflash, z-lab", "dspark, DeepSpec"
WHOLE = "eagle3, SpecForge, whole"  # This one also has a norm for each of its inputs.


@pytest.fixture(scope="module")
def target():
    return drafters.target()


@pytest.fixture
def load(tmp_path, target):
    def load(name, settings=None, changed=None, **options):
        return mcsd.load_drafter(
            drafters.write(tmp_path, name, settings, changed), target, **options
        ).expander

    return load


@pytest.mark.parametrize(
    ("name", "settings", "layers"),
    [
        (SPECFORGE, {"eagle_config": {IDS: [1, 3, 5]}}, (2, 4, 6)),
        (SPECFORGE, {"eagle_config": {IDS: [2, 3, 5]}}, (2, 3, 5)),
        ("eagle3, speculators", {IDS: [1, 3, 5]}, (1, 3, 5)),
        (ZLAB, {"dflash_config": {"target_layer_ids": [0, 2, 4], "mask_token_id": 3}}, (1, 3, 5)),
        (ZLAB, {"dflash_config": {}, "target_layer_ids": [0, 1, 2], "mask_token_id": 3}, (1, 2, 3)),
    ],
)
def test_each_layouts_ids_name_the_right_states_and_can_be_overridden(load, name, settings, layers):
    assert load(name, settings).layers == layers
    assert load(name, settings, layers=[0, 5, 1]).layers == (0, 5, 1)


def test_eagle3_without_ids_warns_that_the_default_is_a_guess(load):
    with pytest.warns(UserWarning, match=r"the usual \[2, 3, 3\] are a guess"):
        load(SPECFORGE, {"eagle_config": None})


def test_d2t_of_zeros_is_the_identity(load):
    assert load("eagle3, SpecForge, whole").subset is None
    assert load(SPECFORGE, changed={"d2t": np.zeros(10, np.int64)}).subset.ids.tolist() == [
        *range(10)
    ]


def test_stored_copies_of_the_targets_tables_are_not_held(load):
    assert "embedding.weight" not in load(SPECFORGE).weights
    assert not {"embedding.weight", "output.weight"} & load(DSPARK).weights.keys()
    assert "embedding.weight" in load("eagle3, speculators", {"embed_requires_grad": True}).weights


def test_rope_theta_is_read_from_either_place_and_can_be_overridden(load):
    def theta(network):
        return round(network.architecture.layers[0].mixer.rotary.frequencies[2] ** -2)

    assert theta(load(SPECFORGE)) == 50
    assert theta(load(SPECFORGE, {"rope_parameters": None, "rope_theta": 70.0})) == 70
    assert (
        theta(load(SPECFORGE, rope_theta=10_000))
        == theta(load("eagle3, speculators", rope_theta=1e4))
        == 10_000
    )


def test_flags_that_have_no_oracle_here_are_read(load):
    nested = drafters.layouts()[ZLAB]["config"]["dflash_config"]
    assert load(ZLAB, {"dflash_config": nested | {"causal_head": True}}).causal == (True, True)
    assert load("dspark, speculators", {"sample_from_anchor": False}).first_row == 1
    assert load("dflash, transformers").causal == (False, False)


@pytest.mark.parametrize(
    ("name", "settings", "changed", "message"),
    [
        (
            ZLAB,
            {"dflash_config": {"mask_token_id": 3}},
            {},
            "does not say which of the target's layers",
        ),
        (ZLAB, {"dflash_config": {"target_layer_ids": [0, 3, 5]}}, {}, "needs a mask_token_id"),
        (
            ZLAB,
            {"architectures": ["DFlash2DraftModel"]},
            {},
            "DFlash 2, whose config needs .* conv_kernel_size",
        ),
        (ZLAB, {"conv_kernel_size": 2}, {}, "DFlash 2, whose config needs .* conv_group_size"),
        (ZLAB, {"projector_type": "domino"}, {}, "it is Domino"),
        (ZLAB, {"num_target_layers": 36}, {}, "a target with layers 36, and this one has 6"),
        (ZLAB, {"block_size": 1}, {}, "block_size of 1"),
        (ZLAB, {"dflash_config": {"target_layer_ids": 3, "mask_token_id": 3}}, {}, "wrong type"),
        (
            ZLAB,
            {},
            {"layers.0.mlp_conv.base_kernel": np.ones(2, np.float32)},
            "variant that is not implemented",
        ),
        (ZLAB, {}, {"fc.weight": None}, "has no tensor 'fc.weight'"),
        (DSPARK, {"markov_head_type": "gated"}, {}, "markov_head_type 'gated'"),
        (DSPARK, {"model_type": "gemma4_text"}, {}, "of the type 'gemma4_text'"),
        (SPECFORGE, {}, {"d2t": None}, "drafts 10 of the target's tokens, but has no d2t"),
        (SPECFORGE, {}, {"d2t": np.full(10, 7)}, "one that the target does not have"),
        (SPECFORGE, {}, {"d2t": -np.arange(10)}, "names a token twice"),
        (SPECFORGE, {"vocab_size": 32}, {}, "a target with vocabulary 32"),
        (
            SPECFORGE,
            {"eagle_config": {IDS: [1, 15, 28]}},
            {},
            r"layers \[2, 16, 29\], and this target has 6",
        ),
        (
            SPECFORGE,
            {"architectures": ["EagleLlamaForCausalLM"], "draft_vocab_size": None},
            {},
            "EAGLE-1 or EAGLE-2",
        ),
        (
            "eagle3, speculators",
            {"target_hidden_size": 64},
            {},
            "width 64, and this one has 16; use it with owner/target",
        ),
        ("eagle3, speculators", {"speculators_model_type": "peagle"}, {}, "it is P-EAGLE"),
    ],
)
def test_another_targets_drafter_or_an_unknown_variant_is_refused_by_name(
    load, name, settings, changed, message
):
    with pytest.raises(mcsd.InputError, match=message):
        load(name, settings, changed)


def test_drafter_and_language_model_are_not_taken_for_each_other(tmp_path, folders, target):
    folder = drafters.write(tmp_path, SPECFORGE, {"architectures": ["LlamaForCausalLM"]})
    with pytest.raises(mcsd.InputError, match="is a drafter, and no language model"):
        mcsd.load_model(folder)
    with pytest.raises(mcsd.InputError, match="is no EAGLE-3 or DFlash drafter"):
        mcsd.load_drafter(folders[0], target)
    with pytest.raises(mcsd.InputError, match="loaded for a target of another shape"):
        mcsd.generate(tiny.model(), mcsd.load_drafter(folder, target), [[1]], sampling=tiny.GREEDY)


@pytest.mark.parametrize(
    ("name", "format"), [("dspark, speculators", "orbax"), (SPECFORGE, "specforge")]
)
def test_saved_drafter_loads_the_same(tmp_path, target, name, format):
    drafter = mcsd.load_drafter(
        drafters.write(tmp_path / "in", name), target, layers=[3, 0, 1][: 2 + (name == SPECFORGE)]
    )
    mcsd.save_drafter(drafter, tmp_path / "out", format=format)
    jax.tree.map(
        np.testing.assert_array_equal, mcsd.load_drafter(tmp_path / "out", target), drafter
    )
    with pytest.raises(mcsd.InputError, match="new or empty folder"):
        mcsd.save_drafter(drafter, tmp_path / "in", format=format)


def test_export_has_specforges_own_tensors(tmp_path, target):
    from safetensors.numpy import load_file

    mcsd.save_drafter(
        mcsd.load_drafter(drafters.write(tmp_path / "in", SPECFORGE), target),
        tmp_path / "out",
        format="specforge",
    )
    theirs, ours = (load_file(tmp_path / each / "model.safetensors") for each in ("in", "out"))
    del theirs["embed_tokens.weight"]
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), ours, theirs)


def nested(name, **changes):
    layer = drafters.layouts()[name]["config"]["transformer_layer_config"] | changes
    return {
        "transformer_layer_config": {
            key: value for key, value in layer.items() if value is not None
        }
    }


def test_speculators_dspark_drafts_from_the_first_mask_unless_it_says_otherwise(load):
    assert load("dspark, speculators", {"sample_from_anchor": None}).first_row == 1


def test_speculators_dflash2_has_that_librarys_sizes_where_its_config_has_none(load):
    network = load("dflash2, speculators", {"conv_kernel_size": None, "selector_top_k": None})
    assert (network.conv_kernel_size, network.selector_top_k, network.selector_rank) == (2, 16, 5)


def test_a_drafter_for_ministral_3_does_not_grow_its_queries_although_it_copies_the_setting(load):
    name = "dflash, speculators"
    copied = nested(
        name,
        rope_parameters={"rope_type": "default", "rope_theta": 50.0, "llama_4_scaling_beta": 0.1},
    )
    assert load(name, copied).architecture == load(name).architecture


def test_a_window_is_kept_however_it_is_written(load):
    eagle = load(name := "eagle3, speculators", nested(name, sliding_window=4))
    sliding = {
        "layer_types": ["sliding_attention", "full_attention"],
        "use_sliding_window": None,
        "sliding_window": 4,
    }
    dflash = load(name := "dflash, speculators", nested(name, **sliding))
    assert [
        [layer.mixer.window for layer in each.architecture.layers] for each in (eagle, dflash)
    ] == [[4], [4, None]]


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3", "llama"])
def test_speculators_drafter_for_qwen3_5_has_plain_layers_that_turn_the_whole_head(
    load, model_type
):
    rotary = {
        "rope_theta": 1e4,
        "rope_type": "default",
        "partial_rotary_factor": 0.25,
        "mrope_section": [1, 1, 2],
    }
    copied = nested(name := "dflash, speculators", model_type=model_type, rope_parameters=rotary)
    assert load(name, copied).architecture.layers == load(name, rope_theta=1e4).architecture.layers


@pytest.mark.parametrize("name", [DSPARK, "eagle3, DeepSpec"])
@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe", "qwen3-moe"])
def test_deepspec_drafter_has_plain_layers_though_it_copies_its_targets_whole_config(
    load, name, family
):
    import transformers

    theirs, own = (
        transformers.AutoConfig.for_model(**families.CONFIGS[family]),
        drafters.layouts()[name]["config"],
    )
    rotary = theirs.rope_parameters | own["rope_parameters"]
    copied = theirs.to_dict() | own | {"model_type": theirs.model_type, "rope_parameters": rotary}
    assert load(name, copied).architecture == load(name).architecture


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "phi3"},
        {"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": False},
        {
            "rope_parameters": None,
            "rope_theta": 50.0,
            "rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]},
        },
    ],
    ids=str,
)
def test_specforges_eagle3_has_llamas_layers_whatever_it_copies_from_its_target(load, settings):
    assert load(SPECFORGE, settings).architecture == load(SPECFORGE).architecture


def test_eagle3_whose_heads_do_not_divide_its_width_loads(load):
    changed = {"q_proj": (48, 32), "o_proj": (16, 48)}
    changed = {
        f"midlayer.self_attn.{name}.weight": tiny.tensor(name, shape)
        for name, shape in changed.items()
    }
    architecture = load(SPECFORGE, {"num_attention_heads": 6}, changed).architecture
    assert (architecture.width, architecture.heads, architecture.head_dim) == (16, 6, 8)


def test_dflash_follows_causal_and_refuses_settings_that_it_lacks(load):
    assert load(ZLAB, {"causal": True}).causal == (True, True)
    assert load(ZLAB, {"causal": True, "is_causal": False}).causal == (False, False)
    for name, value in {
        "use_swa": True,
        "attention_value_scale": 0.7,
        "is_neox_style": False,
    }.items():
        with pytest.raises(mcsd.InputError, match=f"sets {name}"):
            load(ZLAB, {name: value})


READS = {"target_layer_ids": [0, 3, 5], "mask_token_id": 3}


@pytest.mark.parametrize(
    ("name", "settings", "key"),
    [
        (ZLAB, {"next_years_setting": False}, "next_years_setting"),
        (ZLAB, {"dflash_config": READS | {"swa_window_size": 4}}, "swa_window_size"),
        (ZLAB, {"dflash_config": READS | {"rope_theta": 7.0}}, "rope_theta"),
        (ZLAB, {"dflash_config": READS | {"attention_mode": "mla"}}, "attention_mode"),
        (
            ZLAB,
            {"rope_parameters": {"rope_theta": 50.0, "interleaved": True}},
            "rope_parameters.interleaved",
        ),
        (ZLAB, {"norm_before_residual": True}, "norm_before_residual"),
        (SPECFORGE, {"logit_scale": 0.5}, "logit_scale"),
        (SPECFORGE, {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        (
            SPECFORGE,
            {"eagle_config": {IDS: [1, 3, 5], "use_last_layernorm": False}},
            "use_last_layernorm",
        ),
        (
            "eagle3, speculators",
            nested("eagle3, speculators", attention_multiplier=2),
            "attention_multiplier",
        ),
    ],
)
def test_a_key_that_could_change_the_drafts_and_is_not_followed_is_refused_by_name(
    load, name, settings, key
):
    with pytest.raises(mcsd.InputError, match=f"sets {key} to"):
        load(name, settings)


def test_keys_that_change_nothing_are_accepted(load):
    exported = {
        IDS: [1, 3, 5],
        "use_aux_hidden_state": True,
        "use_mtp_layernorm": False,
        "parallel_draft_step": 1,
    }
    others = {
        "_name_or_path": "x",
        "torch_dtype": "float16",
        "top_k": 50,
        "image_token_id": 3,
        "eagle_config": exported,
    }
    assert load(SPECFORGE, others).architecture == load(SPECFORGE).architecture


def renamed(name, old, new):
    """Returns the changes that store the tensors which begin with `old` under `new`."""
    tensors = drafters.tensors(drafters.layouts()[name]["shapes"])
    moved = {key: values for key, values in tensors.items() if key.startswith(old)}
    assert moved
    return dict.fromkeys(moved) | {
        new + key.removeprefix(old): values for key, values in moved.items()
    }


def assert_same_network(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize(
    ("name", "beginnings"),
    [
        (
            DSPARK,
            {
                "markov_head.": "logit_head.markov_head.",
                "confidence_head.": "logit_head.confidence_head.",
            },
        ),
        (DSPARK, {"markov_head.": "", "confidence_head.proj.": "confidence_proj."}),
        (
            WHOLE,
            {
                "fc_norm.0.": "aux_norm_low.",
                "fc_norm.1.": "aux_norm_mid.",
                "fc_norm.2.": "aux_norm_high.",
            },
        ),
    ],
    ids=["logit_head", "bare", "aux_norm"],
)
def test_tensors_load_under_the_other_names_that_servers_take(load, name, beginnings):
    changed = {
        key: values
        for old, new in beginnings.items()
        for key, values in renamed(name, old, new).items()
    }
    assert_same_network(load(name, changed=changed), load(name))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (SPECFORGE, {"truncated_vocab_size": 10}),
        (SPECFORGE, {"truncated_vocab_size": 16}),
        (SPECFORGE, {"truncated_vocab_size": 10, "draft_vocab_size": None}),
        (SPECFORGE, {"num_aux_hidden_states": 3, "use_aux_norm": False}),
        (WHOLE, {"use_aux_norm": True, "fc_norm": None}),
        (ZLAB, {"mask_token": "<|MASK|>", "has_own_lm_head": False, "rope_is_neox_style": True}),
        (DSPARK, {"shift_label": True, "dspark_draft_topk": 8}),
        ("dspark, SpecForge", {"block_size": None, "dspark_block_size": 5}),
        ("dspark, SpecForge", {"block_size": None, "dspark_config": {"block_size": 5}}),
    ],
    ids=str,
)
def test_settings_are_read_under_the_other_keys_that_servers_take(load, name, settings):
    assert_same_network(load(name, settings), load(name))


def test_dspark_drafts_from_the_first_mask_if_vllms_key_says_so(load):
    assert load(DSPARK, {"dspark_bonus_anchor": True}).first_row == 1


def test_a_confidence_head_that_the_config_leaves_off_and_a_zero_bias_are_not_read(load):
    network = load(DSPARK, {"enable_confidence_head": False}, {"fc.bias": np.zeros(16, np.float32)})
    assert network.weights.keys() == load(DSPARK).weights.keys() - {
        "confidence.weight",
        "confidence.bias",
    }


def test_a_mask_embedding_in_a_file_of_its_own_is_not_ignored(load, tmp_path):
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(mcsd.InputError, match=r"mask_embedding\.pt"):
        load(ZLAB)


def test_a_save_opens_although_its_config_has_an_unknown_key(tmp_path, target):
    drafter = mcsd.load_drafter(drafters.write(tmp_path / "in", ZLAB), target)
    mcsd.save_drafter(drafter, tmp_path / "out")
    [path] = (tmp_path / "out").glob("*/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"note": "mine"}))
    assert (
        mcsd.load_drafter(tmp_path / "out", target).expander.architecture
        == drafter.expander.architecture
    )


EMBEDDING, OUTPUT = (
    tiny.params(drafters.TARGET)[f"{name}.weight"] for name in ("model.embed_tokens", "lm_head")
)
NOISE = tiny.tensor("noise", (16, 16))


@pytest.mark.parametrize(
    ("name", "stored", "path", "theirs"),
    [
        (SPECFORGE, "embed_tokens.weight", "embedding.weight", EMBEDDING),
        (DSPARK, "embed_tokens.weight", "embedding.weight", EMBEDDING),
        (DSPARK, "lm_head.weight", "output.weight", OUTPUT),
    ],
    ids=["eagle3 embedding", "dspark embedding", "dspark output layer"],
)
def test_a_stored_table_is_used_if_it_was_trained_and_not_if_it_is_a_copy_or_random(
    load, name, stored, path, theirs
):
    one_row, from_nothing = theirs + NOISE * (np.arange(16) == 3)[:, None], NOISE + NOISE[0]
    for trained in (theirs + 0.1 * NOISE, one_row, from_nothing):
        np.testing.assert_array_equal(load(name, changed={stored: trained}).weights[path], trained)
    for unused in (theirs, theirs.astype(jax.numpy.bfloat16), 4 * NOISE, 0 * NOISE, np.nan * NOISE):
        assert path not in load(name, changed={stored: unused}).weights


@pytest.mark.parametrize("axes", [None, "Auto", "Explicit"])
def test_copies_of_the_tables_are_recognised_beside_a_quantised_or_sharded_target(tmp_path, axes):
    mesh = axes and jax.make_mesh(
        (2, 2), ("data", "model"), (getattr(jax.sharding.AxisType, axes),) * 2
    )
    target = drafters.target(mesh=mesh) if axes else mcsd.quantize(drafters.target())
    folder = drafters.write(
        tmp_path, DSPARK, changed={"embed_tokens.weight": EMBEDDING, "lm_head.weight": OUTPUT}
    )
    assert (
        not {"embedding.weight", "output.weight"}
        & mcsd.load_drafter(folder, target).expander.weights.keys()
    )


@pytest.mark.parametrize(
    ("name", "tokens"), [(SPECFORGE, drafters.COVERED), ("eagle3, SpecForge, whole", range(16))]
)
def test_eagle3_without_an_output_layer_borrows_the_targets_and_a_save_remembers_its_tables(
    load, target, tmp_path, name, tokens
):
    network = load(
        name, changed={"lm_head.weight": None, "embed_tokens.weight": EMBEDDING + 0.1 * NOISE}
    )
    np.testing.assert_allclose(
        network.logits(target, NOISE[None])[0], NOISE @ OUTPUT[tokens].T, atol=1e-5
    )
    mcsd.save_drafter(mcsd.TreeDrafter(network), tmp_path / "saved")
    jax.tree.map(
        np.testing.assert_array_equal,
        mcsd.load_drafter(tmp_path / "saved", target).expander,
        network,
    )
    with pytest.raises(mcsd.InputError, match="needs an output layer"):
        mcsd.save_drafter(mcsd.TreeDrafter(network), tmp_path / "exported", format="specforge")
