"""Compares verification rules on the very same rounds.

Rules differ by only a few percent, which the noise between separate runs would hide.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key
from tqdm.auto import tqdm

from mcsd_jax.decode.arguments import make_rows
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.padding import with_padded_prompts
from mcsd_jax.decode.plan import Plan
from mcsd_jax.decode.score import ScoredTrees
from mcsd_jax.decode.state import Rows, State
from mcsd_jax.engine.shapes import prompt_keys
from mcsd_jax.engine.task import Task
from mcsd_jax.lab.bench import reports
from mcsd_jax.lab.bench.summary import (
    format_estimate,
    format_ratio,
    format_setting,
    format_table,
    grouped,
    named_plans,
)
from mcsd_jax.lab.corpus.identity import plan_code_identity
from mcsd_jax.lab.corpus.intervals import ratio_of_totals
from mcsd_jax.loading.identity import digest
from mcsd_jax.models.protocol import placement_of
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.hosts import to_host
from mcsd_jax.text.prompt_files import PromptRow
from mcsd_jax.verify import Verifier

_VERIFICATIONS_PER_ROUND = 16  # Each round is verified this many times, with fresh random numbers.


def compare_rules(
    pipeline: Pipeline,
    rows: Sequence[PromptRow],
    plans: Sequence[Plan],
    *,
    temperatures: Sequence[float | None] = (None,),
    out: Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> reports.Report:
    """Measures each verification rule's expected tokens per target call, and returns the report.

    Plans that differ only in their rule form a family. The family's first plan decodes each answer, and at each of
    its rounds every rule of the family is asked how many tokens it would have accepted.

    The other arguments are those of `time_systems`.
    """
    families: dict[Plan, list[Plan]] = {}
    for plan in dict.fromkeys(plans):
        families.setdefault(dataclasses.replace(plan, verifier=Plan.verifier), []).append(plan)
    prompts = [row.prompt for row in rows]
    settings = {"seed": 0, **settings, "batch_size": 1}
    cases = [
        [pipeline.prepare(prompts, temperature=each, plan=plan, **settings) for plan in family]
        for family in families.values()
        for each in temperatures
    ]
    resolved = reports.settings_of(pipeline, [jobs[0] for jobs in cases[: len(temperatures)]])
    names = {plan: name for name, plan in named_plans(plans).items()}
    resolved["plans"] = {name: plan.to_dict() for plan, name in names.items()}
    resolved["own_code_identity_sha256"] = digest(
        [plan_code_identity(pipeline.planner, plan) for plan in names]
    )
    report = reports.open_report(out, "rules", resolved, runs=[])
    turns = [(jobs, index) for jobs in cases for index in range(len(rows))]
    done = len(report["runs"])
    for jobs, index in tqdm(
        turns[done:], "judging", total=len(turns), initial=done, disable=not progress
    ):
        task = jobs[0].task(index)
        decoders = [pipeline.planner.decoder(job.plan, task.max_new_tokens) for job in jobs]
        rounds, tokens = to_host(_judge(decoders, _row(decoders[0], task, jobs[0].plan)))
        place = {
            "temperature": jobs[0].settings()["temperature"],
            "prompt": index,
            "baseline": names[jobs[0].plan],
        }
        expected = {names[job.plan]: float(each) for job, each in zip(jobs, tokens[0], strict=True)}
        report["runs"].append(place | {"rounds": int(rounds[0]), "tokens": expected})
        reports.save(out, report)
    report["summary"] = summarise(report["runs"])
    reports.save(out, report)
    return report


def summarise(runs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns each verification rule's tokens per target call, and their ratio to those of its baseline: the first of
    the plans that differ from it only in their rule.

    Tokens that are accepted past the end of an answer count too.
    """
    summary = []
    for temperature, at_temperature in grouped(runs, "temperature").items():
        for baseline, own in grouped(at_temperature, "baseline").items():
            tokens = {
                name: np.array([run["tokens"][name] for run in own]) for name in own[0]["tokens"]
            }
            rounds = sum(run["rounds"] for run in own)
            for name, each in tokens.items():
                gain = dict(
                    zip(("ratio", "interval"), ratio_of_totals(each, tokens[baseline]), strict=True)
                )
                row = {
                    "temperature": temperature,
                    "system": name,
                    "baseline": baseline,
                    "rounds": rounds,
                }
                summary.append(row | {"tokens_per_call": float(each.sum() / rounds), "gain": gain})
    return summary


def format_rules(report: reports.Report) -> str:
    rows = [
        [
            f"{row['temperature']:g}",
            row["system"],
            str(row["rounds"]),
            format_estimate(row["tokens_per_call"], None),
            "1" if row["system"] == row["baseline"] else format_ratio(row["gain"], digits=3),
        ]
        for row in report["summary"]
    ]
    header = ["temperature", "plan", "rounds", "tokens/call", "over the first rule (95%)"]
    return format_table(header, rows, [format_setting(report)])


def _row(decoder: Decoder, task: Task, plan: Plan) -> Rows:
    row = make_rows(
        decoder,
        [task.tokens],
        key=prompt_keys([task.seed], [task.key_number]),
        sampling=task.sampling,
        draft_sampling=task.draft_sampling,
        stop_threshold=plan.stop_threshold,
        node_threshold=plan.node_threshold,
        eos_ids=task.eos_ids,
    )
    return with_padded_prompts(row, decoder.target.context_length)


@jax.jit
def _judge(decoders: list[Decoder], rows: Rows) -> tuple[Int[Array, "1"], Float[Array, "1 rules"]]:
    """Decodes one answer with the first decoder, and scores every decoder's verification rule on the same rounds.

    Returns its number of rounds, and the total tokens that each decoder's rule would expect from those rounds.

    A rule that draws its candidates in another way gets a tree of its own in each round, drafted from the same
    state.
    """

    def run(decoders: list[Decoder], rows: Rows) -> tuple[Array, Array]:
        first = decoders[0]
        others = {decoder.verifier.drawing: decoder for decoder in reversed(decoders)}
        del others[first.verifier.drawing]

        def watch(totals: Array, state: State, scored: ScoredTrees, _: State) -> Array:
            trees = {drawing: decoder.draft_and_score(state) for drawing, decoder in others.items()}
            key = jax.random.fold_in(jax.random.split(state.rows.keys[0])[1], state.stats.rounds[0])
            rules = [decoder.verifier for decoder in decoders]
            return totals + jnp.stack(
                [_expected_tokens(rule, trees.get(rule.drawing, scored), key) for rule in rules]
            )

        end, totals = first.run(rows, jnp.zeros(len(decoders), jnp.float32), watch)
        return end.stats.rounds[:1], totals[None]

    return placement_of(decoders[0].target).run(run, decoders, rows, batch=1)


def _expected_tokens(rule: Verifier, scored: ScoredTrees, key: Key[Array, ""]) -> Float[Array, ""]:
    """Returns the mean number of tokens that `rule` emits from the first row's tree, over several draws of its random
    numbers.

    Any other rows only pad the batch for a mesh.
    """
    proposal, p = jax.tree.map(lambda rows: rows[0], (scored.proposal, scored.p))
    coins = jax.random.uniform(key, (_VERIFICATIONS_PER_ROUND, len(p)), jnp.float32)
    last_accepted = jax.vmap(lambda coins: rule.judge(proposal, p, coins).node)(coins)
    return 1 + proposal.depths[last_accepted].mean()
