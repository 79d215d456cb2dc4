"""Measures a target and its drafter on this device, for `tree="auto"`, and caches the figures on disk."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from mcsd_jax import __version__
from mcsd_jax.core.tree import DynamicTree, Tree
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.kernels import hardware, trials
from mcsd_jax.kernels.billing import Billing
from mcsd_jax.loading.drafter_configs import OURS
from mcsd_jax.loading.identity import digest, weights_digest
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.models.prefill import prefill_chunk
from mcsd_jax.models.protocol import Model, backbone, devices_of, placement_of, platform_of
from mcsd_jax.planning import timers
from mcsd_jax.planning.agreement import estimate_acceptance, sample_text
from mcsd_jax.planning.costs import (
    SAMPLING,
    TARGET,
    CacheSize,
    CacheUse,
    Costs,
    Rounds,
    attention_roles,
)
from mcsd_jax.system.memo import remembered
from mcsd_jax.system.notes import say

# Raise this when what is measured changes, so that older measurements are no longer found.
_METHOD = 9
_REPEATS = 11
_UNLIMITED_DEPTH = 16  # This is the full depth of a drafter that has no limit of its own.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurement:
    """The timings and the acceptance of a target and its drafter on their devices. They serve every batch size.

    Attributes:
        acceptance: the chance that a first candidate is accepted, along a short built-in answer.
        is_model: whether the drafter is a separate language model, and not a head such as EAGLE.
        most_depth: the max depth of a tree to consider, for this drafter on this platform.
        data_ways: the parts into which a mesh splits the batch.
        billing, one_pass, cache_sizes: as in `Rounds`.
        prefill_chunk: the tokens in each call of a prefill.
    """

    acceptance: float
    costs: Costs
    is_model: bool = True
    most_depth: int = 8
    data_ways: int = 1
    billing: Billing = Billing.WHOLE_SHAPE
    prefill_chunk: int = 16
    one_pass: bool = False
    cache_sizes: Mapping[str, CacheSize] = dataclasses.field(default_factory=dict)

    def rows_per_device(self, rows: int) -> int:
        return math.ceil(rows / self.data_ways)

    def prefill_seconds(self, role: str, tokens: int) -> float:
        return self.costs.prefill_seconds(role, tokens, self.prefill_chunk)

    def roles(self, bits: int | None) -> tuple[str, str | None]:
        return timers.draft_roles(self.is_model, bits)

    def rounds(
        self,
        slots: int,
        tree: Tree | DynamicTree | None = None,
        bits: int | None = None,
        cache: CacheUse | None = None,
    ) -> Rounds:
        """Returns what the cost model needs to price rounds of `tree`, or with no tree those of plain decoding."""
        plain = Rounds(
            slots=self.rows_per_device(slots),
            billing=self.billing,
            one_pass=self.one_pass,
            cache=cache or CacheUse(),
            cache_sizes=self.cache_sizes,
        )
        if tree is None:
            return plain
        is_timed = self.roles(bits)[0] in self.costs.curves
        draft, draft_round = self.roles(bits if is_timed else None)
        fed = max(tree.beam, 2) if isinstance(tree, DynamicTree) else 2
        return dataclasses.replace(
            plain, widths=(tree.size,), draft=draft, draft_round=draft_round, fed=fed
        )


def measurement(
    target: Model, drafter: TreeDrafter, tokenizer: Tokenizer, *, refresh: bool = False
) -> Measurement:
    """Reads the measurement from the disk cache, or makes it. All hosts use host 0's figures, to agree on a plan."""

    def make() -> dict[str, Any]:
        return dataclasses.asdict(measure(target, drafter, tokenizer))

    return remembered("measurements", _name(target, drafter), make, _from_json, refresh=refresh)


def measure(target: Model, drafter: TreeDrafter, tokenizer: Tokenizer) -> Measurement:
    say("timing this pair, to choose a plan")
    text = sample_text(tokenizer)
    platform = platform_of(target)
    roles = timers.of_target(target, text) | timers.of_drafter(target, drafter, text)
    if timers.can_quantize(drafter):
        roles |= timers.of_drafter(target, drafter, text, bits=8)
    return Measurement(
        acceptance=estimate_acceptance(target, drafter, tokenizer),
        costs=Costs.of(timers.run(roles, _REPEATS)),
        is_model=bool(drafter.expander.models),
        most_depth=min(drafter.expander.most_depth or _UNLIMITED_DEPTH, platform.planned_depth),
        data_ways=placement_of(target).data_ways,
        billing=Billing.of(backbone(target), platform),
        prefill_chunk=prefill_chunk(target, platform),
        one_pass=drafter.expander.one_pass,
        cache_sizes=timers.cache_sizes(target, drafter.expander),
    )


def _name(target: Model, drafter: TreeDrafter) -> str:
    """Returns the measurement's key in the disk cache: a digest of everything that its figures depend on."""
    devices = devices_of(target)
    parts: list[object] = [
        _METHOD,
        __version__,
        jax.__version__,
        drafter.layers,
        drafter.source.config.get(OURS),
    ]
    parts += [
        hardware.description(devices),
        hardware.native_build(devices),
        trials.conditions(devices[0]),
    ]
    for model in (target, drafter.expander):
        shapes = [
            (np.shape(leaf), str(getattr(leaf, "dtype", None))) for leaf in jax.tree.leaves(model)
        ]
        parts += [
            shapes,
            placement_of(model).data_ways,
            placement_of(model).model_ways,
            weights_digest(model),
        ]
    return digest(parts)


def _from_json(stored: dict[str, Any]) -> Measurement:
    curves = _with_numbers(stored["costs"]["curves"])
    measured = dataclasses.replace(
        Measurement(**stored),
        acceptance=float(stored["acceptance"]),
        costs=Costs(curves),
        billing=Billing(stored["billing"]),
        cache_sizes=_with_numbers(stored["cache_sizes"]),
    )
    attention = (role for owner in measured.cache_sizes for role in attention_roles(owner))
    needed = [TARGET, SAMPLING, *measured.roles(None), *attention]
    if not all(curves[role] for role in needed if role):
        raise ValueError("the measurement is incomplete")
    return measured


def _with_numbers(tables: Mapping[str, Mapping[str, float]]) -> dict[str, dict[int, float]]:
    """Converts each table's keys back to integers, after JSON has turned them into strings."""
    return {
        name: {int(key): float(value) for key, value in table.items()}
        for name, table in tables.items()
    }
