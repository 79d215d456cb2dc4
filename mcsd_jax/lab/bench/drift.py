"""Measures how far answers are from the target's own distribution. A lossy verification rule causes such drift.

The target scores each answer again. At each position, the log-probability of the answer's token is compared with
the expected log-probability of a token that the target samples itself. So no baseline's text is needed, and an
exact rule's figures are 0, apart from sampling noise.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.filters import Scored
from mcsd_jax.core.sampling import Sampling, policy_logits
from mcsd_jax.engine.task import Task
from mcsd_jax.lab.corpus.intervals import ratio_of_totals
from mcsd_jax.lab.corpus.states import stack_padded, text_bucket
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.models.scoring import hidden_states, map_positions, text_prefixes
from mcsd_jax.system.hosts import to_host

FIGURES = ("excess_surprise", "ruled_out")
# Scoring a whole text rounds differently from decoding it, which can move the gap between two 16-bit logits by
# this much. A token that misses a filter's cutoff by less does not count as ruled out.
_ROUNDING = 0.125

_PerToken = tuple[Float[Array, "1 new"], Bool[Array, "1 new"]]


def drift_totals(
    target: Model, tasks: Sequence[Task], answers: Sequence[Sequence[int]]
) -> dict[str, float]:
    """Returns two measures of drift, each summed over the tokens of these answers.

    `excess_surprise` is how much less likely, in nats, the target finds each token than a token that it samples
    itself. `ruled_out` counts the tokens that the target would never sample: any but the likeliest under greedy
    decoding, and otherwise those that filters such as top-k remove.
    """
    totals = dict.fromkeys(FIGURES, 0.0)
    for task, answer in zip(tasks, answers, strict=True):
        text = np.array([*task.tokens, *answer], np.int32)
        tokens = stack_padded([text], text_bucket(len(text)))
        positions = len(task.tokens) + np.arange(text_bucket(len(answer)), dtype=np.int32)
        sampling = task.sampling.holding_back(np.array(task.eos_ids, np.int32))
        per_token = to_host(_per_token(target, tokens, positions[None], sampling))
        for name, values in zip(FIGURES, per_token, strict=True):
            totals[name] += float(values[0, : len(answer)].sum())
    return totals


def drift_figures(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns each measure of drift per token, with a 95% interval over the prompts.

    The result is empty if drift was not measured in these runs.
    """
    tokens = np.array([run["tokens"] for run in runs])
    if not tokens.all() or any(name not in run for run in runs for name in FIGURES):
        return {}
    figures = {}
    for name in FIGURES:
        mean, interval = ratio_of_totals(np.array([run[name] for run in runs]), tokens)
        figures[name] = {"mean": mean, "interval": interval}
    return figures


@jax.jit
def _per_token(
    target: Model, tokens: Int[Array, "1 width"], positions: Int[Array, "1 new"], sampling: Sampling
) -> _PerToken:
    """Returns the excess surprise of the token at each of the `positions`, and whether that token is ruled out."""

    def run(target: Model, tokens: Array, positions: Array, sampling: Sampling) -> _PerToken:
        starts = positions[:, 0]

        def at_positions(
            hidden: Float[Array, "1 some width"], positions: Int[Array, "1 some"]
        ) -> _PerToken:
            emitted = jnp.take_along_axis(tokens, positions, axis=1, mode="clip")
            logits = target.logits(hidden).astype(jnp.float32)
            scored = Scored(emitted, jnp.float32(_ROUNDING))
            policy = policy_logits(
                logits, sampling, lambda: text_prefixes(tokens, positions, starts), scored=scored
            )
            p = jax.nn.softmax(policy)
            # Logits serve in place of log-probabilities, since the softmax's normaliser cancels in the difference
            # below.
            expected = jnp.where(p > 0, p * logits, 0.0).sum(-1)
            own_logit = jnp.take_along_axis(logits, emitted[..., None], axis=-1)[..., 0]
            own_policy = jnp.take_along_axis(policy, emitted[..., None], axis=-1)[..., 0]
            return expected - own_logit, jnp.isneginf(own_policy)

        hidden = jnp.take_along_axis(
            hidden_states(target, tokens), positions[..., None] - 1, axis=1, mode="clip"
        )
        return map_positions(at_positions, hidden, positions)

    return placement_of(target).run(run, target, tokens, positions, sampling, batch=1)
