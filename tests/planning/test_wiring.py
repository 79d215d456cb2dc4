"""A drafter whose config misstates its wiring gets its acceptance back."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mcsd_jax as mcsd
from mcsd_jax.models.protocol import causal
from mcsd_jax.planning import agreement, wiring
from tests import drafters, tiny

pytestmark = pytest.mark.slow

READS = {"target_layer_ids": [0, 1], "mask_token_id": 3}
RIGHT = {
    "vocab_size": 264,
    "num_target_layers": 3,
    "rope_parameters": {"rope_theta": 1e4},
    "dflash_config": READS,
}
WRONG = {
    "layers": {"dflash_config": READS | {"target_layer_ids": [1, 2]}},
    "first_row": {"sample_from_anchor": True},
    "embedding_scale": {"input_embedding_scale": 8.0},
    "rope_theta": {"rope_parameters": {"rope_theta": 3.0}},
}


def trained_tensors(target, network):
    """Fits a DFlash network to the target along the built-in text, which is as much as so small a one can learn."""
    tokens, _ = agreement._trial_tokens(target, network, tiny.tokenizer())
    roots = np.linspace(0, tokens.shape[1] - 1, 32).astype(np.int32)
    output = mcsd.feed(
        target, jnp.asarray(tokens), causal(*tokens.shape)[0], None, None, network.layers
    )
    p = jax.nn.softmax(target.logits(output.hidden[:, roots])[0])
    tokens, hidden, states = jax.tree.map(
        lambda array: jnp.repeat(array, 32, axis=0), (tokens, *output[::2])
    )
    text, optimizer = mcsd.Prefix(tokens, roots + 1, roots + 1), optax.adam(0.01)
    seen = mcsd.Seen(target, text, causal(*tokens.shape)[0], roots, hidden, states)

    def loss(weights):
        own = dataclasses.replace(network, weights=weights)
        rows = own.begin(
            own.observe(own.init(*tokens.shape), seen),
            agreement.trial_context(target, text, None),
            1,
            1,
        )
        return optax.softmax_cross_entropy(rows.logits[:, 0], p).mean()

    def step(_, carried):
        updates, state = optimizer.update(jax.grad(loss)(carried[0]), carried[1])
        return optax.apply_updates(carried[0], updates), state

    weights, _ = jax.lax.fori_loop(0, 100, step, (network.weights, optimizer.init(network.weights)))
    return {
        piece.name.removeprefix("model."): np.array(
            weights[path][index if len(weight.pieces) > 1 else ...]
        )
        for path, weight in network.layout().items()
        for index, piece in enumerate(weight.pieces)
    }


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    root, config = tmp_path_factory.mktemp("wiring"), tiny.config(vocab=264, context=64, layers=3)
    params = tiny.params(config)
    params["lm_head.weight"] *= 6  # A sharp target tells drafters apart.
    tiny.tokenizer().save_pretrained(tiny.write_checkpoint(root / "target", config, params))
    target, first = mcsd.load_model(root / "target"), {"fc.weight": tiny.tensor("fc", (16, 32))}
    untrained = mcsd.load_drafter(
        drafters.write(root / "untrained", "dflash, z-lab", RIGHT, first), target
    )
    tensors = trained_tensors(target, untrained.expander)

    def load(*faults, **options):
        settings = RIGHT | {key: value for fault in faults for key, value in WRONG[fault].items()}
        folder = drafters.write(
            tmp_path_factory.mktemp("drafter"), "dflash, z-lab", settings, tensors
        )
        return mcsd.Pipeline.from_pretrained(root / "target", folder, **options)

    return load


def acceptance(pipe):
    return agreement.estimate_acceptance(pipe.target, pipe.draft, pipe.tokenizer)


@pytest.mark.parametrize("fault", WRONG)
def test_each_fault_is_found_and_named_and_a_save_keeps_the_remedy(load, fault, capsys, tmp_path):
    right = load()
    assert acceptance(right) > 0.8 and "reading" not in capsys.readouterr().err
    mended = load(fault)
    assert f"clearly more often with {fault} " in capsys.readouterr().err
    assert acceptance(mended) == pytest.approx(acceptance(right), abs=1e-5)
    mcsd.save_drafter(mended.draft, tmp_path / "saved")
    assert jax.tree.structure(
        mcsd.load_drafter(tmp_path / "saved", right.target)
    ) == jax.tree.structure(mended.draft)


def test_what_the_user_names_stays_and_a_reading_that_is_no_better_is_not_taken(load, capsys):
    pipe = load(draft_layers=[2, 3])
    assert pipe.draft.layers == (2, 3) and acceptance(pipe) < wiring.POOR_ACCEPTANCE
    assert "no other reading is clearly better" in capsys.readouterr().err


def test_a_second_start_tries_nothing_unless_the_record_is_damaged(load, tmp_path, monkeypatch):
    monkeypatch.setenv("MCSD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("mcsd_jax.pipeline.pipeline.keep_compiled_programs", lambda: None)
    load("layers")
    with monkeypatch.context() as patch:
        patch.delattr(wiring, "acceptance_by_root")
        assert load("layers").draft.layers == (1, 2)
    [record] = tmp_path.glob("wirings/*")
    record.write_text('{"layers": [99]}')
    assert load("layers").draft.layers == (1, 2)
