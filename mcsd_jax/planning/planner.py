"""From a pipeline's settings to a plan, and from a plan to the loop that follows it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from mcsd_jax.decode.arguments import check_plan, make_decoder
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.plan import OWN, Plan, best_verifier, is_word
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.convert import as_drafter
from mcsd_jax.draft.head import Head
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.models.protocol import Model
from mcsd_jax.planning import auto
from mcsd_jax.planning.drafter_warnings import DrafterWarnings
from mcsd_jax.planning.measure import Measurement, measurement
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.system.notes import say

PLAN_SETTINGS = {field.name for field in dataclasses.fields(Plan)} - {"drafter"}
_TAIL_SHARE = 4  # a tail has at most this share of a batch's rows


@dataclasses.dataclass(frozen=True, eq=False)
class Planner:
    """Holds a pipeline's models, and remembers the automatic plans and the cheaper drafters that it has made.

    Attributes:
        draft: as the user gave it. Everything but `Pipeline.draft` uses `drafter`.
    """

    target: Model
    draft: Model | Drafter | None
    head: Head | None
    tokenizer: Tokenizer
    _automatic_plans: dict[tuple[int, bool], Plan] = dataclasses.field(default_factory=dict)
    _measured: dict[int, Measurement] = dataclasses.field(default_factory=dict)
    _drafts: dict[tuple[int | None, int | None], Drafter] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def drafter(self) -> Drafter | None:
        return None if self.draft is None else as_drafter(self.draft, self.head)

    @functools.cached_property
    def drafter_warnings(self) -> DrafterWarnings:
        return DrafterWarnings(self.drafter)

    def with_models(self, target: Model, draft: Model | Drafter | None) -> "Planner":
        """For new weights, which change no cost."""
        return dataclasses.replace(
            self, target=target, draft=draft, _drafts=self._drafts if draft is self.draft else {}
        )

    def automatic_plan(self, batch_size: int = 1, *, seeded: bool = False) -> Plan:
        """What `tree="auto"` means at this batch size. The first use of each says on stderr what it is, and why.

        Args:
            seeded: whether a row's sampled tokens have to follow from its seed alone, which rules out a tail.
        """
        if self.drafter is None:
            return Plan()
        if self.drafter.shapes_itself:
            return self._named(OWN)
        if (case := (batch_size, seeded and batch_size > 1)) not in self._automatic_plans:
            plan, reason = self._best_at(batch_size)
            if plan.tree is None and batch_size > 1 and not seeded:
                tail, why = self._best_at(rows := max(batch_size // _TAIL_SHARE, 1))
                if tail.tree is not None:
                    plan = dataclasses.replace(tail, tail_rows=rows)
                    reason += f"; once the running rows are down to {rows}, {why}"
            plan = dataclasses.replace(plan, drafter=self._named(plan.tree).drafter)
            if plan != self._automatic_plans.get((batch_size, not seeded)):
                say(reason)
            self._automatic_plans[case] = plan
        return self._automatic_plans[case]

    def _best_at(self, batch_size: int) -> tuple[Plan, str]:
        if batch_size not in self._measured:
            self._measured[batch_size] = measurement(self.target, self.draft, self.tokenizer, batch_size)  # type: ignore[arg-type]
            self.drafter_warnings.after_measuring(self._measured[batch_size].acceptance)
        return auto.choose(self._measured[batch_size], use_head=self.head is not None)

    def decoder(self, plan: Plan, max_new_tokens: int) -> Decoder:
        """Returns the loop that follows `plan`."""
        check_plan(plan, self.drafter, self.head, "give the pipeline")
        drafter, cheapness = None, (plan.draft_bits, plan.draft_vocabulary)
        if plan.tree is not None and self.drafter is not None:
            drafter = self._drafts.get(cheapness) or self.drafter.cheaper(*cheapness)
            self._drafts[cheapness] = drafter
        head = self.head if plan.use_head else None
        return make_decoder(self.target, drafter, plan, max_new_tokens=max_new_tokens, head=head)

    def resolve(
        self, plan: Plan | Mapping[str, Any] | None, batch: int, settings: Mapping[str, Any], *, seeded: bool = False
    ) -> Plan:
        """Returns `plan`, or else the plan that `settings` imply, with `settings` on top."""
        if unknown := settings.keys() - PLAN_SETTINGS:
            raise InputTypeError(f"there is no setting {min(unknown)!r}; see help(Pipeline.generate)")
        given = {name: value for name, value in settings.items() if value is not None and not is_word(value, "auto")}
        named = Plan(**given)
        if self.draft is None and named.stop_threshold is not None:
            raise InputError("stop_threshold decides how far a draft goes; give the pipeline a draft, or leave it out")
        if plan is not None:
            return Plan.of(plan, **given)
        if self.draft is None or ("tree" not in given and named.tree_attention):
            plan = self.automatic_plan(batch, seeded=seeded)
        else:
            plan = self._named(named.tree if "tree" in given else "4x2x2")
        return dataclasses.replace(plan, **given)

    @property
    def drafter_name(self) -> str | None:
        """What plans and reports call the drafter, unless it is a draft model."""
        return type(self.draft.state_owner).__name__ if isinstance(self.draft, Drafter) else None

    def _named(self, tree: str | None) -> Plan:
        name = self.drafter_name if tree else None
        return Plan(tree=tree, verifier=best_verifier(tree), use_head=self.head is not None, drafter=name)
