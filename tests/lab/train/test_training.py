import json
import os
import shutil

import filelock
import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.lab.corpus.acceptance import acceptance_at_k
from mcsd_jax.lab.corpus.answering import training_corpus
from mcsd_jax.lab.corpus.stored import Corpus, Split
from mcsd_jax.lab.train.calibration import logistic_fit, score_predictions
from mcsd_jax.lab.train.examples import build_examples
from mcsd_jax.loading import store
from mcsd_jax.models.families import with_layers
from mcsd_jax.models.shrink import keep_layers
from tests import reference, tiny
from tests.fixtures.make_fixtures import CONFIGS

pytestmark = pytest.mark.slow

PROMPTS = [f"Prompt {number}" + "!" * (number % 5) for number in range(24)]
SIZES = {"max_new_tokens": 24, "batch_size": 8, "progress": False}
FLAGS = "--max-new-tokens", 24, "--batch-size", 8, "--dtype", "float32", "--json"


@pytest.fixture
def training_flags(folders, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    models = "--target-model", folders[0], "--draft-model", folders[1]
    return *models, "--prompts", tmp_path / "prompts.txt", "--out", tmp_path / "out", *FLAGS


@pytest.mark.parametrize("mixing_ratio", [None, 0.15])
def test_examples_hold_the_drafts_state_and_the_true_chance_of_acceptance(
    pipeline, tmp_path, mixing_ratio
):
    options = {"sampling": mcsd.Sampling(), "seed": 0}
    drafting = {"draws": 1, "mixing_ratio": mixing_ratio, "progress": False}
    with training_corpus(pipeline, PROMPTS[:8], tmp_path, **options, **SIZES) as corpus:
        examples = build_examples(corpus, pipeline.draft, tmp_path, **drafting, **options).sample(
            Split.HELD_OUT
        )
        answer = corpus.answers(corpus.indices(Split.HELD_OUT))
    start, length = int(answer.starts[0]), int(answer.lengths[0])
    text = answer.sequences[:, : start + length]
    p, q = (
        jax.nn.softmax(mcsd.logits(model, text))[0, start - 1 : -1]
        for model in (pipeline.target, pipeline.draft)
    )
    p, q, mixed, place, states = np.asarray(p), np.asarray(q), text.copy(), 0, []
    for example, confidence in enumerate(examples.confidence[:, 0]):
        # The confidence tells which token was drawn, and where.
        gaps = np.abs(np.log(q[place:] / confidence))
        skipped, token = np.unravel_index(gaps.argmin(), gaps.shape)
        place += skipped
        expected = [min(1, p[place, token] / q[place, token]), token == p[place].argmax()]
        np.testing.assert_allclose(examples.labels[example], expected, atol=0.02)
        mixed = text.copy() if mixing_ratio is None else mixed
        mixed[0, start + place] = token
        states.append(mcsd.logits(pipeline.draft, mixed)[0, start + place])
        place += 1
    np.testing.assert_allclose(
        pipeline.draft.logits(examples.hidden[None].astype(np.float32))[0], states, atol=0.02
    )
    assert (len(states) == length) == (mixing_ratio is None)


def test_head_is_told_the_same_of_a_draw_in_training_as_in_decoding(
    pipeline, tmp_path, monkeypatch
):
    options, told = {"sampling": mcsd.Sampling(), "seed": 0}, []
    drafting = {"draws": 1, "mixing_ratio": None, "judges_drawn": True, "progress": False}
    with training_corpus(pipeline, PROMPTS[:8], tmp_path, **options, **SIZES) as corpus:
        examples = build_examples(corpus, pipeline.draft, tmp_path, **drafting, **options)
        answer = corpus.answers(corpus.indices(Split.HELD_OUT))
    example = jax.tree.map(lambda array: array[0], examples.sample(Split.HELD_OUT))
    token = np.abs(pipeline.draft.weights["embedding.weight"] - example.embedding).sum(-1).argmin()

    def listen(head, hidden, confidence, greedy, candidate):
        jax.debug.callback(lambda *inputs: told.append(inputs), hidden, confidence, *candidate)
        return confidence

    monkeypatch.setattr(mcsd.Head, "__call__", listen)
    head, prompt = (
        tiny.random_head(pipeline.draft, judges_drawn=True),
        answer.sequences[:, : answer.starts[0]],
    )
    every_token = {
        "tree": "264",
        "head": head,
        "key": jax.random.key(0),
        "max_new_tokens": 1,
        "trace": True,
    }
    drawn = (
        mcsd.generate(pipeline.target, pipeline.draft, prompt, **every_token)
        .trace.tokens[0, 0, 1:]
        .tolist()
    )
    jax.effects_barrier()
    # These are the root's.
    hidden, confidence, embedding, sharpness = (np.asarray(array[0, 1]) for array in told[0])
    child = drawn.index(token)
    np.testing.assert_allclose(
        [hidden[0], embedding[child]], [example.hidden, example.embedding], atol=5e-3
    )
    np.testing.assert_allclose(
        [confidence[child], sharpness[0]], [example.confidence[0], example.sharpness[0]], 1e-3
    )


def test_train_head_beats_a_constant_and_serves_generate(
    mcsd_command, training_flags, folders, pipeline, tmp_path
):
    status, out, _ = mcsd_command("train-head", *training_flags)
    scores = json.loads(out)["held_out"]
    assert status == 0 and all(
        each.keys() == {"head", "constant", "draft's probability"} for each in scores.values()
    )
    assert all(each["head"]["loss"] < each["constant"]["loss"] for each in scores.values())
    record = (head := mcsd.load_head(tmp_path / "out")).record
    assert head.judges_drawn and head.joint_readout.any()
    assert (record.target, record.draft, record.sampling["temperature"]) == (*map(str, folders), 1)
    flags = (
        "--head",
        tmp_path / "out",
        "--tree",
        "1x1x1x1",
        "--stop-threshold",
        0.5,
        "--min-depth",
        1,
    )
    row = json.loads(mcsd_command("generate", "Hello", *training_flags[:4], *FLAGS, *flags)[1])
    assert row["plan"]["use_head"] and row["levels"] < 4 * row["rounds"]
    assert row["tokens"] == pipeline.generate("Hello", max_new_tokens=24).tokens


def test_papers_recipe_reads_the_hidden_state_alone_and_leans_to_rejection(pipeline, tmp_path):
    def mean_prediction(weight):
        recipe = mcsd.HeadRecipe(
            rejection_weight=weight,
            mixing_ratio=0.15,
            calibrate=False,
            use_confidence=False,
            learning_rate=0.03,
            epochs=4,
        )
        head = mcsd.train_head(pipeline, PROMPTS, tmp_path / "head", recipe=recipe, **SIZES).head
        assert not head.confidence_readout.any() and not head.judges_drawn
        return head(
            jax.random.normal(jax.random.key(0), (256, 16)), np.full(256, 0.5), False
        ).mean()

    assert mean_prediction(6) < mean_prediction(1) - 0.05


@pytest.mark.parametrize("train", [mcsd.train_head, mcsd.distill])
def test_killed_training_goes_on_to_the_same_result(pipeline, tmp_path, monkeypatch, train):
    whole = train(pipeline, PROMPTS, tmp_path / "whole", **SIZES)
    monkeypatch.setattr("mcsd_jax.lab.train.loop.SAVE_EVERY_SECONDS", 0)
    answered, saved = [], []

    def killed_at(calls, number, function):
        def counted(*arguments):
            calls.append(arguments)
            if len(calls) == number:
                raise KeyboardInterrupt
            return function(*arguments)

        return counted

    monkeypatch.setattr(Corpus, "add", killed_at(answered, 10, Corpus.add))
    monkeypatch.setattr(store, "save", killed_at(saved, 3, store.save))
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(pipeline, PROMPTS, tmp_path / "resumed", **SIZES)
    resumed = train(pipeline, PROMPTS, tmp_path / "resumed", **SIZES)
    assert len(answered) == len(PROMPTS) + 1 and [call[3]["step"] for call in saved[:5]] == [
        1,
        2,
        3,
        3,
        4,
    ]
    assert resumed.report == whole.report
    with pytest.raises(ValueError, match="differs in prompts"):
        train(pipeline, PROMPTS[1:], tmp_path / "resumed", **SIZES)


def test_no_command_saves_over_a_model_that_it_reads(
    mcsd_command, training_flags, pipeline, tmp_path
):
    mcsd.save_model(pipeline.target, saved := tmp_path / "saved")
    for arguments in (
        ("distill", *training_flags, "--target-model", saved, "--out", f"{saved}/"),
        ("distill", *training_flags, "--draft-model", saved, "--out", os.path.relpath(saved)),
        ("convert", saved, saved, "--dtype", "bfloat16"),
    ):
        status, _, errors = mcsd_command(*arguments)
        assert (status, "is an input" in errors, store.open_save(saved, "model").path.name) == (
            2,
            True,
            "save-1",
        )


@pytest.mark.parametrize("flags", [("--loss", "kl"), ("--loss", "tv", "--mesh", "2x2")])
def test_distilled_draft_is_accepted_more_often(
    mcsd_command, training_flags, pipeline, tmp_path, flags
):
    if "--mesh" in flags and jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    status, out, _ = mcsd_command(
        "distill", *training_flags, "--epochs", 8, "--learning-rate", 0.01, *flags
    )
    rates = json.loads(out)["acceptance"]
    assert status == 0 and all(rates[k]["gain"]["interval"][0] > 0 for k in ("k=1", "k=4"))
    assert (
        mcsd.Pipeline(pipeline.target, mcsd.load_model(tmp_path / "out"))
        .prepare(["Hello"])
        .plan.tree
    )


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma3", "gpt2-unscaled"])
def test_cut_draft_keeps_its_first_and_last_layers_and_loads_again(name, tmp_path):
    settings = {
        key: value for key, value in CONFIGS[name].items() if key not in ("layer_types", "n_layer")
    }
    settings |= {"num_hidden_layers": 6}
    model = mcsd.from_params(settings, tiny.params(settings))
    mcsd.save_model(keep_layers(model, 2), tmp_path)
    cut = mcsd.load_model(tmp_path, dtype="float32")
    assert cut.architecture.layers == model.architecture.layers[::5]
    np.testing.assert_array_equal(
        cut.weights["blocks.1.down.weight"], model.weights["blocks.5.down.weight"]
    )


def test_every_list_with_an_entry_per_layer_is_cut_with_the_layers():
    settings = tiny.config(layers=3, no_rope_layers=[1, 1, 0], eos_token_id=[1, 2, 3])
    assert with_layers(settings, [0, 2]) == settings | {
        "num_hidden_layers": 2,
        "no_rope_layers": [1, 0],
    }


def test_acceptance_at_k_matches_a_worked_example():
    p, q = np.array([0.1, 0.3, 0.6], np.float32), np.array([0.6, 0.3, 0.1], np.float32)
    rates = jax.vmap(acceptance_at_k, (None, None, 0))(
        p, q, jax.random.uniform(jax.random.key(0), (20000, 3, 2))
    )
    # Only token 0 is ever rejected first. Then only token 2 will do, and it comes next a quarter of the time.
    np.testing.assert_allclose(rates.mean(0), [0.5, 0.625, 1.0], atol=0.01)


def test_calibration_recovers_known_odds():
    features = np.column_stack([np.linspace(-3, 3, 5000), np.ones(5000)])
    labels = np.array([reference.distribution([0, score])[1] for score in features @ [1.5, -0.5]])
    np.testing.assert_allclose(logistic_fit(features, labels), [1.5, -0.5], atol=0.02)
    scores = score_predictions(np.array([0.5, 0.5]), np.array([1.0, 0.4]))
    assert scores == pytest.approx({"loss": np.log(2), "calibration_error": 0.2})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("train-head", "--limit", 2), "at least 3 prompts"),
        (("train-head", "--temperature", 0), "over 0"),
        (("train-head", "--mixing-ratio", 1), "mixing_ratio"),
        (("distill", "--layers", 9), "at most the draft's 1"),
        (("distill", "--learning-rate", "nan"), "learning_rate"),
    ],
)
def test_bad_training_input_is_refused_before_any_work(
    mcsd_command, training_flags, tmp_path, arguments, cause
):
    status, _, errors = mcsd_command(arguments[0], *training_flags, *arguments[1:])
    assert (status, cause in errors, (tmp_path / "out-work").exists()) == (2, True, False)


@pytest.mark.parametrize("train", [mcsd.train_head, mcsd.distill, mcsd.train_drafter])
@pytest.mark.parametrize(
    ("out", "work", "cause"),
    [
        ("out", "out/work", "is in the output folder"),
        ("out", "out", "is in the output folder"),
        ("work/answers", "work", "answers are kept in"),
        ("file/out", "work", "is not a folder"),
        ("taken", "work", "another run is writing"),
    ],
)
def test_a_bad_output_folder_is_refused_before_any_answering(
    deep_pipeline, tmp_path, train, out, work, cause
):
    (tmp_path / "file").touch()
    with (
        filelock.FileLock(tmp_path / "taken" / ".mcsd.lock"),
        pytest.raises(ValueError, match=cause),
    ):
        train(deep_pipeline, PROMPTS[:3], tmp_path / out, work=tmp_path / work, max_new_tokens=1)
    assert not list(tmp_path.rglob("*.npz"))


def test_new_answers_in_an_old_work_folder_are_trained_on_anew(pipeline, tmp_path):
    def weights(prompts):
        trained = mcsd.distill(
            pipeline, prompts, tmp_path / "out", max_new_tokens=4, progress=False
        )
        return np.asarray(trained.draft.weights["output.weight"])

    first = weights(["a", "b", "c", "d"])
    with pytest.raises(mcsd.InputError, match="answers is from a run that differs in prompts"):
        weights(["e", "f", "g", "h"])
    shutil.rmtree(tmp_path / "out-work" / "answers")
    assert not np.array_equal(weights(["e", "f", "g", "h"]), first)
