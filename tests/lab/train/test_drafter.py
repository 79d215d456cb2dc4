import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.lab.train import loop
from mcsd_jax.lab.train.unrolled import unroll
from tests import drafters, tiny

PROMPTS = [f"Question {number}" for number in range(12)]
RECIPE = mcsd.DrafterRecipe(vocabulary=96, steps=2, epochs=25, learning_rate=0.03)
SETTINGS = {"recipe": RECIPE, "max_new_tokens": 24, "progress": False}


@pytest.fixture(scope="module")
def target_folder(tmp_path_factory):
    return tiny.write_text_model(tmp_path_factory.mktemp("target"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def alone(target_folder):
    return mcsd.Pipeline.from_pretrained(target_folder)


@pytest.fixture(scope="module")
def trained(alone, tmp_path_factory):
    root = tmp_path_factory.mktemp("drafter")
    return root, mcsd.train_drafter(
        alone, PROMPTS, root / "out", export=root / "export", **SETTINGS
    )


def test_training_sees_what_the_publishers_code_drafts(tmp_path):
    target, name = drafters.target(), "eagle3, SpecForge, whole"
    network = mcsd.load_drafter(drafters.write(tmp_path, name), target).expander
    tokens, slots = jnp.asarray(drafters.TEXT[None]), jnp.arange(3, 28)[None]

    # Training lets an accelerator round its float32 products.
    @jax.jit
    @jax.default_matmul_precision("highest")
    def logits(network, target):
        states = mcsd.feed(
            target,
            tokens,
            jnp.arange(34)[None],
            jnp.tri(34, dtype=bool)[None],
            None,
            network.layers,
        ).states
        return jnp.stack(
            [
                network.logits(target, each)[0]
                for each in unroll(network, target, tokens, states, slots, 4)
            ],
            1,
        )

    with np.load(drafters.FIXTURES / "drafter_outputs.npz") as outputs:
        np.testing.assert_allclose(logits(network, target), outputs[name][3:28], atol=1e-4)


@pytest.mark.slow
def test_trained_drafter_is_accepted_and_its_export_drafts_the_same(trained, alone, target_folder):
    root, result = trained
    assert (
        len(result.drafter.expander.subset.ids) == 96
        and result.report["held_out"][0]["sampled"] > 0.5
    )
    pipelines = [
        mcsd.Pipeline.from_pretrained(target_folder, root / name) for name in ("out", "export")
    ]
    ours, exported = (
        each.generate("Question 77", tree="2x2", max_new_tokens=24) for each in pipelines
    )
    assert ours.tokens == alone.generate("Question 77", max_new_tokens=24).tokens
    assert ours.stats == exported.stats and ours.stats.rounds < 24 / 1.4


@pytest.mark.slow
def test_interrupted_training_ends_as_if_it_had_not_been(trained, alone, tmp_path, monkeypatch):
    root, result = trained
    shutil.copytree(
        root / "out-work", tmp_path / "out-work", ignore=shutil.ignore_patterns("drafter-*")
    )
    shuffled, taken = loop.shuffled, []

    def interrupt(count, size, step, seed):
        taken.append(step)
        monkeypatch.setattr(loop, "SAVE_EVERY_SECONDS", 0 if step == 9 else 1e9)
        if len(taken) == 13:
            raise KeyboardInterrupt
        return shuffled(count, size, step, seed)

    monkeypatch.setattr(loop, "shuffled", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mcsd.train_drafter(alone, PROMPTS, tmp_path / "out", **SETTINGS)
    resumed = mcsd.train_drafter(alone, PROMPTS, tmp_path / "out", **SETTINGS)
    assert taken[13] == 10
    jax.tree.map(np.testing.assert_array_equal, resumed.drafter, result.drafter)


@pytest.mark.slow
def test_command_learns_from_given_text_on_a_mesh_without_keeping_states(
    target_folder, tmp_path, mcsd_command
):
    rows = [{"question": prompt, "answer": "abcdefgh" * 3} for prompt in PROMPTS]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = [
        "train-drafter",
        "--target-model",
        target_folder,
        "--prompts",
        file,
        "--out",
        tmp_path / "out",
        "--json",
    ]
    status, _, error = mcsd_command(*command, "--answer-field", "solution")
    assert status == 2 and "has no answer under 'solution'; it has answer" in error
    recipe = [
        "--epochs",
        30,
        "--steps",
        1,
        "--learning-rate",
        0.03,
        "--rows-per-step",
        2,
        "--vocabulary",
        16,
    ]
    status, report, error = mcsd_command(
        *command, *recipe, "--answer-field", "answer", "--no-keep-states", "--mesh", "2x2"
    )
    assert status == 0, error
    assert (
        json.loads(report)["training_tokens"] == 11 * 25
        and json.loads(report)["held_out"][0]["sampled"] > 0.8
    )
    assert [part.name for part in tmp_path.glob("out-work/given-*/*/")] == ["texts"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"answers": ["one"]}, "one for each of the 12 prompts"),
        ({"answers": ["text"] * 11 + [None]}, "answer 12 must be text"),
        ({"recipe": mcsd.DrafterRecipe(layers=[1, 9])}, r"layers \[1, 9\], and this target has 2"),
        ({"recipe": mcsd.DrafterRecipe(layers=[1]), "export": "somewhere"}, "reads three"),
    ],
)
def test_bad_request_is_refused_before_any_work(alone, tmp_path, options, message):
    with pytest.raises(mcsd.InputError, match=message):
        mcsd.train_drafter(alone, PROMPTS, tmp_path / "out", **options)
    assert not list(tmp_path.rglob("*.npz"))


@pytest.mark.parametrize("export", ["out", "out/inner", "out-work", "."])
def test_an_export_that_clashes_is_refused_before_any_work(pipeline, tmp_path, export):
    with pytest.raises(mcsd.InputError, match="clashes"):
        mcsd.train_drafter(pipeline, ["a", "b", "c"], tmp_path / "out", export=tmp_path / export)
    assert not list(tmp_path.iterdir())
