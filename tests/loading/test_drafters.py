"""Reading drafters' files, the mistakes that other libraries made with them included."""

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import drafters, tiny

IDS = "eagle_aux_hidden_state_layer_ids"
SPECFORGE, ZLAB, DSPARK = "eagle3, SpecForge", "dflash, z-lab", "dspark, DeepSpec"


@pytest.fixture(scope="module")
def target():
    return drafters.target()


@pytest.fixture
def load(tmp_path, target):
    def load(name, settings=None, changed=None, **options):
        return mcsd.load_drafter(drafters.write(tmp_path, name, settings, changed), target, **options).expander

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
    assert load(SPECFORGE, changed={"d2t": np.zeros(10, np.int64)}).subset.ids.tolist() == [*range(10)]


def test_stored_copies_of_the_targets_tables_are_not_held(load):
    assert "embedding.weight" not in load(SPECFORGE).weights
    assert not {"embedding.weight", "output.weight"} & load(DSPARK).weights.keys()
    assert "embedding.weight" in load("eagle3, speculators", {"embed_requires_grad": True}).weights


def test_rope_theta_is_read_from_either_place_and_can_be_overridden(load):
    def theta(network):
        return round(network.architecture.layers[0].mixer.rotary.frequencies[2] ** -2)

    assert theta(load(SPECFORGE)) == 50
    assert theta(load(SPECFORGE, {"rope_parameters": None, "rope_theta": 70.0})) == 70
    assert theta(load(SPECFORGE, rope_theta=10_000)) == theta(load("eagle3, speculators", rope_theta=1e4)) == 10_000


def test_flags_that_have_no_oracle_here_are_read(load):
    nested = drafters.layouts()[ZLAB]["config"]["dflash_config"]
    assert load(ZLAB, {"dflash_config": nested | {"causal_head": True}}).causal == (True, True)
    assert load("dspark, speculators", {"sample_from_anchor": False}).first_row == 1
    assert load("dflash, transformers").causal == (False, False)


@pytest.mark.parametrize(
    ("name", "settings", "changed", "message"),
    [
        (ZLAB, {"dflash_config": {"mask_token_id": 3}}, {}, "does not say which of the target's layers"),
        (ZLAB, {"dflash_config": {"target_layer_ids": [0, 3, 5]}}, {}, "needs a mask_token_id"),
        (ZLAB, {"architectures": ["DFlash2DraftModel"]}, {}, "it is DFlash 2, which is not implemented"),
        (ZLAB, {"conv_kernel_size": 2}, {}, "it is DFlash 2"),
        (ZLAB, {"projector_type": "domino"}, {}, "it is Domino"),
        (ZLAB, {"num_target_layers": 36}, {}, "a target with layers 36, and this one has 6"),
        (ZLAB, {"block_size": 1}, {}, "block_size of 1"),
        (ZLAB, {"dflash_config": {"target_layer_ids": 3, "mask_token_id": 3}}, {}, "wrong type"),
        (ZLAB, {}, {"layers.0.mlp_conv.base_kernel": np.ones(2, np.float32)}, "variant that is not implemented"),
        (ZLAB, {}, {"fc.weight": None}, "has no tensor 'fc.weight'"),
        (DSPARK, {"markov_head_type": "gated"}, {}, "markov_head_type 'gated'"),
        (DSPARK, {"model_type": "gemma4_text"}, {}, "of the type 'gemma4_text'"),
        (SPECFORGE, {}, {"d2t": None}, "drafts 10 of the target's tokens, but has no d2t"),
        (SPECFORGE, {}, {"d2t": np.full(10, 7)}, "one that the target does not have"),
        (SPECFORGE, {}, {"d2t": -np.arange(10)}, "names a token twice"),
        (SPECFORGE, {"vocab_size": 32}, {}, "a target with vocabulary 32"),
        (SPECFORGE, {"eagle_config": {IDS: [1, 15, 28]}}, {}, r"layers \[2, 16, 29\], and this target has 6"),
        (SPECFORGE, {"architectures": ["EagleLlamaForCausalLM"], "draft_vocab_size": None}, {}, "EAGLE-1 or EAGLE-2"),
        (
            "eagle3, speculators",
            {"target_hidden_size": 64},
            {},
            "width 64, and this one has 16; use it with owner/target",
        ),
        ("eagle3, speculators", {"speculators_model_type": "peagle"}, {}, "it is P-EAGLE"),
    ],
)
def test_another_targets_drafter_or_an_unknown_variant_is_refused_by_name(load, name, settings, changed, message):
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


@pytest.mark.parametrize(("name", "format"), [("dspark, speculators", "orbax"), (SPECFORGE, "specforge")])
def test_saved_drafter_loads_the_same(tmp_path, target, name, format):
    drafter = mcsd.load_drafter(
        drafters.write(tmp_path / "in", name), target, layers=[3, 0, 1][: 2 + (name == SPECFORGE)]
    )
    mcsd.save_drafter(drafter, tmp_path / "out", format=format)
    jax.tree.map(np.testing.assert_array_equal, mcsd.load_drafter(tmp_path / "out", target), drafter)
    with pytest.raises(mcsd.InputError, match="new or empty folder"):
        mcsd.save_drafter(drafter, tmp_path / "in", format=format)


def test_export_has_specforges_own_tensors(tmp_path, target):
    from safetensors.numpy import load_file

    mcsd.save_drafter(
        mcsd.load_drafter(drafters.write(tmp_path / "in", SPECFORGE), target), tmp_path / "out", format="specforge"
    )
    theirs, ours = (load_file(tmp_path / each / "model.safetensors") for each in ("in", "out"))
    del theirs["embed_tokens.weight"]
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), ours, theirs)


def nested(name, **changes):
    layer = drafters.layouts()[name]["config"]["transformer_layer_config"] | changes
    return {"transformer_layer_config": {key: value for key, value in layer.items() if value is not None}}


def test_speculators_dspark_drafts_from_the_first_mask_unless_it_says_otherwise(load):
    assert load("dspark, speculators", {"sample_from_anchor": None}).first_row == 1


def test_a_window_is_kept_however_it_is_written(load):
    eagle = load(name := "eagle3, speculators", nested(name, sliding_window=4))
    sliding = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": None, "sliding_window": 4}
    dflash = load(name := "dflash, speculators", nested(name, **sliding))
    assert [[layer.mixer.window for layer in each.architecture.layers] for each in (eagle, dflash)] == [[4], [4, None]]


def test_a_drafter_for_qwen3_5_has_plain_layers_that_turn_the_whole_head(load):
    copied = nested(name := "dflash, speculators", model_type="qwen3_5_text", partial_rotary_factor=0.25)
    assert load(name, copied).architecture == load(name).architecture


def test_dflash_follows_causal_and_refuses_settings_that_it_lacks(load):
    assert load(ZLAB, {"causal": True}).causal == (True, True)
    for name, value in {"use_swa": True, "attention_value_scale": 0.7, "is_neox_style": False}.items():
        with pytest.raises(mcsd.InputError, match=f"sets {name}"):
            load(ZLAB, {name: value})
