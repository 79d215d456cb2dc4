"""A loaded drafter gets all that a draft model does."""

import json
import warnings

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.decode.result import Stats
from mcsd_jax.lab.corpus.answering import answers_to
from mcsd_jax.lab.tune.estimate import Estimator
from mcsd_jax.planning import auto
from mcsd_jax.planning.agreement import estimate_acceptance
from mcsd_jax.planning.drafter_warnings import DrafterWarnings
from mcsd_jax.planning.measure import measure
from tests import drafters, tiny

PROMPTS = ["Hi", "A longer prompt, which is read in several chunks", "Why?"]
# Few tokens are likely, so that a random drafter is sometimes right.
FEW = {"logit_bias": dict.fromkeys((70, 71, 72), 30.0), "max_new_tokens": 20}


@pytest.fixture(scope="module")
def drafted(folders, drafter_folder):
    return mcsd.Pipeline.from_pretrained(folders[0], drafter_folder)


def test_pipeline_recognises_a_drafter_and_streams_the_targets_text(pipeline, drafted):
    stream = drafted.stream(PROMPTS[1], **FEW)
    assert "".join(stream) == pipeline.generate(PROMPTS[1], tree="none", **FEW).text
    assert stream.answer.stats.accepted > 3 and str(stream.answer.plan).startswith(
        "drafter DFlash, tree dynamic"
    )


@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
@pytest.mark.slow
def test_replay_counts_the_rounds_of_a_real_run(pipeline, kind):
    own = mcsd.Pipeline(pipeline.target, drafters.random(kind, pipeline.target), pipeline.tokenizer)
    plan = mcsd.Plan(tree="2x2", int8_draft=kind == "dspark")
    job = own.prepare(PROMPTS, plan=mcsd.Plan(), batch_size=1, **FEW)
    with answers_to(own, job, None, progress=False) as answers:
        counted = Estimator(own, answers, job, 1).count(plan)
    real = own.generate(PROMPTS, plan=plan, **FEW)
    assert (
        [run["rounds"] for run in counted] == [answer.stats.rounds for answer in real] != [20] * 3
    )


@pytest.mark.thorough
def test_tune_and_step_costs_take_a_drafter(folders, drafter_folder, tmp_path, mcsd_command):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    models = [
        "--target-model",
        folders[0],
        "--draft-model",
        drafter_folder,
        "--draft-layers",
        1,
        0,
        1,
    ]
    status, _, error = mcsd_command(
        "tune",
        *models,
        "--prompts",
        prompts,
        "--max-new-tokens",
        6,
        "--out",
        tmp_path / "plan.yaml",
    )
    assert status == 0, error
    assert "draft-layers" in (tmp_path / "plan.yaml").read_text()
    assert (
        mcsd_command("generate", "--config", tmp_path / "plan.yaml", "--max-new-tokens", 3, "Hi")[0]
        == 0
    )
    for name in (drafter_folder, "eagle3"):
        flags = [
            "--random-weights",
            "--nodes",
            8,
            "--tree",
            "2x1",
            "--peak-bandwidth",
            10,
            "--json",
        ]
        status, report, error = mcsd_command("bench", *models[:2], "--draft-model", name, *flags)
        assert status == 0, error
        assert json.loads(report)["settings"]["draft"] == str(name)


@pytest.mark.slow
def test_measurement_of_a_drafter_gives_a_plan_within_its_block(drafted):
    measured = measure(drafted.target, drafted.draft, drafted.tokenizer)
    assert (
        measured.most_depth == 5
        and measured.roles(None)[1] in measured.costs.curves
        and not measured.is_model
    )
    free = {"target": {64: 1.0}, "drafter's level": {64: 0.001}}
    assert (
        "depth=5"
        in auto.choose(tiny.measurement(free, acceptance=0.95, most_depth=5, is_model=False), 1)[
            0
        ].tree
    )
    assert (
        auto.choose(tiny.measurement({"drafter's round": {64: 5.0}}, is_model=False), 1)[0].tree
        is None
    )


@pytest.mark.slow
def test_estimate_tells_a_drafter_that_knows_the_target_from_one_that_does_not(pipeline):
    @jax.tree_util.register_static
    class Flat(mcsd.Expander):
        def expand(self, state, work, frontier, context):
            return (
                frontier.tokens[..., None],
                0.0 * frontier.tokens[..., None] + np.zeros(264, np.float32),
                work,
            )

    flat, sharp = tiny.Bigram.of(np.full(264, 1 / 264)), tiny.Bigram.of(np.eye(264)[0])
    assert estimate_acceptance(flat, mcsd.TreeDrafter(Flat()), pipeline.tokenizer) == pytest.approx(
        1, abs=1e-4
    )
    assert estimate_acceptance(
        sharp, mcsd.TreeDrafter(Flat()), pipeline.tokenizer
    ) == pytest.approx(1 / 264, abs=1e-4)


def test_drafter_that_is_hardly_ever_accepted_is_reported_once_with_likely_causes(
    folders, drafter_folder, drafted
):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        DrafterWarnings(drafted.draft).after_answering(Stats(100, 100, 700, 60, 0, 100))
        DrafterWarnings(drafted.draft).after_answering(Stats(100, 0, 0, 0, 0, 0))  # plain decoding
    fresh = mcsd.Pipeline.from_pretrained(folders[0], drafter_folder)
    with pytest.warns(
        UserWarning, match="hardly ever accepted .* Likely causes: .*--draft-layers"
    ) as caught:
        for _ in range(2):
            fresh.generate(
                "Hi",
                tree="1",
                max_new_tokens=60,
                eos_ids=[],
                draft_sampling=mcsd.Sampling(logit_bias={5: 99}),
            )
    assert len(caught) == 1


def test_thinking_mode_is_warned_of_unless_it_is_turned_off(drafted):
    thinking = mcsd.Pipeline(drafted.target, drafted.draft, tiny.tokenizer())
    thinking.tokenizer.chat_template = (
        tiny.CHAT_TEMPLATE + "{{ '' if enable_thinking is not false else 'no' }}"
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        thinking.prepare("Hi", tree="1", chat_template_kwargs={"enable_thinking": False})
    with pytest.warns(UserWarning, match="trained with thinking off"):
        thinking.prepare("Hi", tree="1")


def test_suffix_learns_the_answers_that_it_drafts_for_and_compiles_nothing_for_them(
    folders, caplog
):
    pipe = mcsd.Pipeline.from_pretrained(folders[0], "suffix")
    settings = {
        "max_new_tokens": 40,
        "temperature": 1,
        "seed": 0,
        "eos_ids": [],
        "prefix_cache": False,
    }
    plain, first = (pipe.generate("Hi", tree=tree, **settings) for tree in ("none", "auto"))
    with jax.log_compiles():
        again = pipe.generate("Hi", **settings)
        # The second of these is drafted from the first by the same engine.
        _, repeated = pipe.generate(
            ["Ho"] * 2, batch_size=1, **settings | {"seed": [1, 1], "max_new_tokens": 37}
        )
    assert plain.tokens == first.tokens == again.tokens and "_shifted_in" not in caplog.text
    assert "Compiling jit(_run)" not in caplog.text
    assert first.stats.rounds > 30 and max(again.stats.rounds, repeated.stats.rounds) < 15
    pipe.update(draft=pipe.draft)
    assert pipe.generate("Hi", **settings).stats.rounds == first.stats.rounds

    fixed = mcsd.Pipeline(pipe.target, mcsd.SuffixDrafter.build(), pipe.tokenizer)
    fixed.planner.learn([1], [2, 3])
    assert fixed.planner.learned is None
