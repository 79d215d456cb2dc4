"""Measures how often one of k drafted candidates is accepted under each verification rule, at each token of the
target's own answers.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from tqdm.auto import tqdm

from mcsd_jax.decode.plan import Plan
from mcsd_jax.lab.bench import reports
from mcsd_jax.lab.bench.summary import format_estimate, format_table, grouped
from mcsd_jax.lab.corpus.acceptance import Distribution, Rates, acceptance_at_k, summed_acceptance
from mcsd_jax.lab.corpus.answering import answers_to, work_folder
from mcsd_jax.lab.corpus.intervals import ratio_of_totals
from mcsd_jax.models.protocol import require_model
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.hosts import to_host
from mcsd_jax.text.prompt_files import PromptRow
from mcsd_jax.verify import VERIFIERS

MAX_K = 8
GREEDY = "greedy"
BOUND = "bound for independent draws"


def acceptance(
    pipeline: Pipeline,
    rows: Sequence[PromptRow],
    *,
    temperatures: Sequence[float | None] = (None,),
    out: Path | None = None,
    work: Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> reports.Report:
    """Measures how often each verification rule accepts one of k candidates, for each k, and returns the report.

    The arguments are those of `sweep`.
    """
    require_model(pipeline.draft, "the pipeline's draft")
    settings = {"seed": 0, **settings, "plan": Plan()}
    jobs = [
        pipeline.prepare([row.prompt for row in rows], temperature=each, **settings)
        for each in temperatures
    ]
    report = reports.open_report(out, "acceptance", reports.settings_of(pipeline, jobs), runs=[])
    if "summary" in report:
        return report
    # A report from an earlier release may lack one of the verification rules. Its sampled runs are then dropped, so
    # that they are measured again with every rule.
    report["runs"] = [
        run
        for run in report["runs"]
        if GREEDY in run["accepted"] or VERIFIERS.keys() <= run["accepted"].keys()
    ]
    for job in jobs:
        temperature = job.settings()["temperature"]
        shared = job.shared_settings()
        sampling = shared.sampling.holding_back(np.array(shared.eos_ids, np.int32))
        rates = _greedy if sampling.greedy[0] else _sampled
        done = sum(run["temperature"] == temperature for run in report["runs"])
        with answers_to(
            pipeline, job, work or (out and work_folder(out, None)), progress=progress
        ) as corpus:
            for index in tqdm(range(done, corpus.size), "verifying", disable=not progress):
                answer = corpus.answers([index], corpus.longest())
                key = jax.random.fold_in(jax.random.key(job.seed + 1), index)
                sums = summed_acceptance(
                    pipeline.target, pipeline.draft, answer, sampling, key, rates=rates, k=MAX_K
                )
                run = {"temperature": temperature, "prompt": index, "group": rows[index].group}
                accepted = {rule: each[0].tolist() for rule, each in to_host(sums).items()}
                report["runs"].append(
                    run | {"tokens": int(answer.lengths[0]), "accepted": accepted}
                )
                reports.save(out, report)
    report["summary"] = summarise(report["runs"])
    reports.save(out, report)
    return report


def independent_draws_bound(
    p: Float[Array, "vocab"], q: Float[Array, "vocab"]
) -> Float[Array, "k"]:
    """Returns, for k from 1 to `MAX_K`, the highest acceptance rate that any exact rule can have with k independent
    draws from `q`.

    That is `1 + min over sets of tokens A of p(A) - q(A)^k` (Hu et al., arXiv 2502.18779). The best set is a
    prefix of the tokens in order of `p / q`.
    """
    order = jnp.argsort(jnp.where(q > 0, p / q, jnp.inf))
    gaps = jnp.cumsum(p[order]) - jnp.cumsum(q[order]) ** jnp.arange(1, MAX_K + 1)[:, None]
    return 1 + gaps.min(-1, initial=0)


def summarise(runs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the acceptance rates per temperature, set of prompts and verification rule, with 95% intervals from
    resampling the answers.
    """
    summary = []
    for temperature, at_temperature in grouped(runs, "temperature").items():
        for group, own in grouped(at_temperature, "group").items():
            tokens = np.array([run["tokens"] for run in own])
            for rule in own[0]["accepted"]:
                rates, intervals = ratio_of_totals(
                    np.array([run["accepted"][rule] for run in own]), tokens[:, None]
                )
                row = {
                    "temperature": temperature,
                    "group": group,
                    "rule": rule,
                    "tokens": int(tokens.sum()),
                }
                summary.append(row | {"rates": rates, "intervals": intervals})
    return summary


def format_acceptance(report: reports.Report) -> str:
    shown = (1, 2, 4, MAX_K)
    rows = [
        [
            f"{row['temperature']:g}",
            row["group"],
            row["rule"],
            *(
                format_estimate(
                    row["rates"][k - 1],
                    row["intervals"] and [end[k - 1] for end in row["intervals"]],
                )
                for k in shown
            ),
        ]
        for row in report["summary"]
    ]
    return format_table(["temperature", "set", "rule", *(f"k = {k} (95%)" for k in shown)], rows)


def _sampled(p: Distribution, q: Distribution, uniforms: Float[Array, "k 2"]) -> Rates:
    """Returns each verification rule's acceptance rate at one position, for each number of candidates k, and also
    `independent_draws_bound`.
    """
    rates = {rule.name: acceptance_at_k(p, q, uniforms, rule) for rule in VERIFIERS.values()}
    return rates | {BOUND: independent_draws_bound(p, q)}


def _greedy(p: Distribution, q: Distribution, _: Float[Array, "k 2"]) -> Rates:
    """Returns, for each k, whether the target's top token is among the draft's top k."""
    return {GREEDY: (q > q[p.argmax()]).sum() <= jnp.arange(MAX_K)}
