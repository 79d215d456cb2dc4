import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mcsd_jax as mcsd
from mcsd_jax.loading.identity import model_identity, require_same_run, weights_digest
from tests import ggufs, tiny


def test_digest_sees_a_change_to_any_array_but_not_to_the_dtype(pipeline, folders):
    leaves = jax.tree.leaves(pipeline.target)
    changed = [
        [leaf + (place == number) for place, leaf in enumerate(leaves)]
        for number in range(len(leaves))
    ]
    assert len({*map(weights_digest, [leaves, *changed])}) == len(leaves) + 1
    assert weights_digest(mcsd.load_model(folders[0], dtype="bfloat16")) == weights_digest(
        pipeline.target
    )


def test_digest_takes_what_a_users_model_may_hold():
    assert weights_digest([jnp.ones(3), 2.0, jax.random.key(0)]) != weights_digest(
        [jnp.ones(3), 3.0]
    )


def test_setting_that_is_no_longer_given_is_a_difference():
    with pytest.raises(ValueError, match=r"stop \(\['x'\] then, None now\)"):
        require_same_run(
            {"settings": {"stop": ["x"]}}, {"settings": {}}, place="here", remedy="begin again"
        )


def test_record_without_an_identity_resumes_and_one_with_another_is_refused():
    now = {"models": {"target_identity_sha256": "new", "dtype": "float32"}}
    require_same_run({"models": {"dtype": "float32"}}, now, place="here", remedy="begin again")
    for stored in ("old", None):
        earlier = {"models": {"target_identity_sha256": stored, "dtype": "float32"}}
        with pytest.raises(mcsd.InputError, match="differs in target identity"):
            require_same_run(earlier, now, place="here", remedy="begin again")


def test_identity_covers_the_config_the_end_tokens_and_the_defaults():
    changes = [
        {},
        {"rope_theta": 9.0},
        {"rms_norm_eps": 1e-3},
        {"hidden_act": "gelu"},
        {"eos_token_id": 3},
    ]
    changes += [
        {"repetition_penalty": 1.1},
        *({"generation_config": {"temperature": each}} for each in (0.5, 0.6)),
    ]
    assert len({model_identity(tiny.model(**change)) for change in changes}) == len(changes)


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_identity_sees_the_smallest_change_to_the_last_number_of_any_array(bits, monkeypatch):
    monkeypatch.setattr("mcsd_jax.loading.checksums._CHUNK", 100)
    # At these sizes no panel ends in padding.
    model = tiny.model(layers=1, vocab=32, num_key_value_heads=4)
    leaves, structure = jax.tree.flatten(mcsd.quantize(model, bits=bits) if bits else model)
    found = {model_identity(structure.unflatten(leaves))}
    for number, leaf in enumerate(leaves):
        changed = np.array(leaf, order="C")
        changed.reshape(-1)[-1:].view(np.uint8)[0] ^= 1
        found.add(
            model_identity(structure.unflatten([*leaves[:number], changed, *leaves[number + 1 :]]))
        )
    assert len(found) == len(leaves) + 1


def test_identity_survives_a_save_a_wider_dtype_and_a_mesh(folders, tmp_path, compilations):
    model = mcsd.load_model(folders[0], dtype="bfloat16")
    mcsd.save_model(model, tmp_path, format="safetensors")
    copy = mcsd.load_model(tmp_path, dtype="float32", mesh=mcsd.make_mesh(data=2, model=4))
    compilations.clear()
    assert model_identity(copy) == model_identity(model) and not compilations


@pytest.mark.parametrize("kind", ["Q4_K", "Q8_0"])
def test_identity_of_a_quantised_file_is_the_same_in_panels_and_on_a_mesh(
    kind, tmp_path, monkeypatch
):
    monkeypatch.setattr("mcsd_jax.loading.checksums._CHUNK", 10_000)
    ggufs.write_llama(path := tmp_path / "model.gguf", usual=kind)
    models = (
        mcsd.load_model(path, dtype="float32", mesh=mesh)
        for mesh in (None, mcsd.make_mesh(model=4, data=2))
    )
    assert len(set(map(model_identity, models))) == 1


def test_identity_is_the_same_where_a_mesh_splits_a_byte_of_codes():
    weight = mcsd.quantize(tiny.model(layers=1), bits=4).weights["blocks.0.down.weight"].arranged(1)
    assert model_identity(weight.divisible(32)) == model_identity(weight)


def test_identity_of_a_drafter_covers_its_settings_but_not_its_mesh(
    pipeline, folders, drafter_folder
):
    split = mcsd.load_model(folders[0], dtype="float32", mesh=mcsd.make_mesh(data=4, model=2))
    usual, on_mesh = (
        model_identity(mcsd.load_drafter(drafter_folder, each)) for each in (pipeline.target, split)
    )
    assert (
        usual
        == on_mesh
        != model_identity(mcsd.load_drafter(drafter_folder, pipeline.target, rope_theta=7.0))
    )


def test_identity_of_a_head_or_a_users_model_covers_static_settings_but_no_names(pipeline):
    class Own(nnx.Module):
        def __init__(self, theta):
            self.linear, self.theta = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), theta
            self.key = nnx.data(jax.random.key(0))

    assert model_identity(Own(1.0)) == model_identity(Own(1.0)) != model_identity(Own(2.0))
    head = tiny.random_head(pipeline.draft)
    renamed = dataclasses.replace(head, record=dataclasses.replace(head.record, draft="elsewhere"))
    assert (
        model_identity(renamed)
        == model_identity(head)
        != model_identity(tiny.random_head(pipeline.draft, seed=1))
    )
