"""How far answers have moved from the target's own distribution, as they do under a lossy rule.

The target reads each answer again. At each place it knows the log-probability to expect of a token that it samples
itself, so no baseline's text is needed, and an exact rule's figures are 0 but for chance.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.filters import Scored
from mcsd_jax.core.sampling import Sampling, policy_logits
from mcsd_jax.engine.resolver import Task
from mcsd_jax.lab.corpus.intervals import ratio_of_totals
from mcsd_jax.lab.corpus.states import stack_padded, text_bucket
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.models.scoring import hidden_states, map_positions, text_prefixes
from mcsd_jax.system.hosts import to_host

FIGURES = ("excess_surprise", "ruled_out")
# A difference of two 16-bit logits may round otherwise by this much when a text is read whole.
_ROUNDING = 0.125

_PerToken = tuple[Float[Array, "1 new"], Bool[Array, "1 new"]]


def drift_totals(
    target: Model, tasks: Sequence[Task], answers: Sequence[Sequence[int]]
) -> dict[str, float]:
    """Returns two sums over the tokens of these answers.

    `excess_surprise` is by how many nats the target finds each token less likely than one that it samples itself.
    `ruled_out` counts those that it would never sample: all but the likeliest if greedy, or else what the filters drop.
    """
    totals = dict.fromkeys(FIGURES, 0.0)
    for task, answer in zip(tasks, answers, strict=True):
        text = np.array([*task.tokens, *answer], np.int32)
        tokens = stack_padded([text], text_bucket(len(text)))
        places = len(task.tokens) + np.arange(text_bucket(len(answer)), dtype=np.int32)
        sampling = task.settings.sampling.holding_back(np.array(task.settings.eos_ids, np.int32))
        per_token = to_host(_per_token(target, tokens, places[None], sampling))
        for name, values in zip(FIGURES, per_token, strict=True):
            totals[name] += float(values[0, : len(answer)].sum())
    return totals


def drift_figures(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns each figure per token, with a 95% interval over the prompts, or nothing if the runs lack them."""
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
    target: Model, tokens: Int[Array, "1 width"], places: Int[Array, "1 new"], sampling: Sampling
) -> _PerToken:
    def run(target: Model, tokens: Array, places: Array, sampling: Sampling) -> _PerToken:
        starts = places[:, 0]

        def at_places(
            hidden: Float[Array, "1 some width"], places: Int[Array, "1 some"]
        ) -> _PerToken:
            emitted = jnp.take_along_axis(tokens, places, axis=1, mode="clip")
            logits = target.logits(hidden).astype(jnp.float32)
            scored = Scored(emitted, jnp.float32(_ROUNDING))
            policy = policy_logits(
                logits, sampling, lambda: text_prefixes(tokens, places, starts), scored=scored
            )
            p = jax.nn.softmax(policy)
            # The normaliser of the log-probabilities cancels in the difference.
            expected = jnp.where(p > 0, p * logits, 0.0).sum(-1)
            own_logit = jnp.take_along_axis(logits, emitted[..., None], axis=-1)[..., 0]
            own_policy = jnp.take_along_axis(policy, emitted[..., None], axis=-1)[..., 0]
            return expected - own_logit, jnp.isneginf(own_policy)

        hidden = jnp.take_along_axis(
            hidden_states(target, tokens), places[..., None] - 1, axis=1, mode="clip"
        )
        return map_positions(at_places, hidden, places)

    return placement_of(target).run(run, target, tokens, places, sampling, batch=1)
