"""`Planner`: turns a pipeline's settings into a `Plan`, and a `Plan` into the `Decoder` that follows it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mcsd_jax.decode.arguments import check_plan, make_decoder
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.plan import OWN, Plan, check_plan_settings, is_word
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.convert import as_drafter
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.head_function import AnyHead
from mcsd_jax.draft.suffix import SuffixDrafter
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.models.protocol import Model, platform_of
from mcsd_jax.planning import auto, own_text
from mcsd_jax.planning.costs import CacheUse
from mcsd_jax.planning.drafter_warnings import DrafterWarnings
from mcsd_jax.planning.measure import Measurement, measurement
from mcsd_jax.planning.steering import AdaptiveSteering, CostEstimate, Steering
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.system.notes import say
from mcsd_jax.verify import INVARIANT_RULE, is_drafter_invariant

PLAN_SETTINGS = {field.name for field in dataclasses.fields(Plan)} - {"drafter"}
# If the user gives a plan setting, the engine normally stops adapting the plan while it runs. These settings are
# exceptions, since adapting never changes them.
_KEEP_ADAPTIVE = {
    "int8_draft",
    "int4_draft",
    "draft_vocabulary",
    "use_head",
    "tree_attention",
    "draft_forced",
}


class _Workload(NamedTuple):
    """The key under which an automatic plan is cached: all that it depends on, besides the models' measurement."""

    slots: int
    allows_tail: bool
    allows_lookup: bool
    cache: CacheUse


class Planner:
    """Chooses a pipeline's `Plan`, and builds the `Decoder` for it.

    It holds the models, and caches the automatic plans and the cheaper (such as quantised) drafters that it has made.

    Attributes:
        draft: the draft as the user gave it, which `Pipeline.draft` shows. Everything else uses `drafter`, its wrapped
            form.
        learned: a suffix drafter with the answers so far added to its index, or None if no answer has been added.
    """

    def __init__(
        self,
        target: Model,
        draft: Model | Drafter | None,
        head: AnyHead | None,
        tokenizer: Tokenizer,
    ) -> None:
        self.target = target
        self.draft = draft
        self.head = head
        self.tokenizer = tokenizer
        self.learned: SuffixDrafter | None = None
        self._measured: Measurement | None = None
        self._automatic_plans: dict[_Workload, Plan] = {}
        self._drafts: dict[tuple[int | None, int | None], Drafter] = {}

    @functools.cached_property
    def drafter(self) -> Drafter | None:
        return None if self.draft is None else as_drafter(self.draft, self.head)

    @functools.cached_property
    def drafter_warnings(self) -> DrafterWarnings:
        return DrafterWarnings(self.drafter)

    @functools.cached_property
    def _lookup_pays(self) -> bool:
        return own_text.lookup_pays(self.target)

    def with_models(self, target: Model, draft: Model | Drafter | None) -> "Planner":
        """Returns a planner for new weights of the same shapes. It keeps the measurement, since calls cost the same."""
        planner = Planner(target, draft, self.head, self.tokenizer)
        planner._measured = self._measured
        planner._automatic_plans = dict(self._automatic_plans)
        if draft is self.draft:
            planner.learned = self.learned
            planner._drafts = dict(self._drafts)
        return planner

    def learn(self, prompt: Sequence[int], answer: Sequence[int]) -> None:
        if isinstance(self.drafter, SuffixDrafter) and self.drafter.learns and answer:
            self.learned = (self.learned or self.drafter).after_answering(prompt, answer)

    def measured(self, *, refresh: bool = False) -> Measurement:
        """Returns the timings and the acceptance of the target and its drafter, which must be a `TreeDrafter`."""
        assert isinstance(self.drafter, TreeDrafter)
        if refresh or self._measured is None:
            self._measured = measurement(self.target, self.drafter, self.tokenizer, refresh=refresh)
            self._automatic_plans.clear()
            self.drafter_warnings.after_measuring(self._measured.acceptance)
        return self._measured

    def automatic_plan(
        self,
        slots: int = 1,
        cache: CacheUse | None = None,
        *,
        allows_tail: bool = True,
        allows_lookup: bool = True,
    ) -> Plan:
        """Returns the plan that `tree="auto"` picks for this many slots. A new pick is logged to stderr, with why.

        Args:
            cache: how long the rows will be, if that is known.
        """
        allows_lookup = allows_lookup and self._lookup_pays
        if self.drafter is None:
            return own_text.lookup_plan(slots) if allows_lookup else self._plan_with_tree(None)
        if self.drafter.shapes_itself:
            return self._plan_with_tree(OWN)
        measured = self.measured()
        usual = platform_of(self.target).usual_context
        workload = _Workload(
            slots,
            allows_tail or slots == 1,
            allows_lookup,
            (cache or CacheUse(usual, 2 * usual)).rounded(),
        )
        if workload not in self._automatic_plans:
            lookup = measured.is_model and allows_lookup
            plan, reason = auto.choose(
                measured, slots, workload.cache, allows_tail=allows_tail, lookup=lookup
            )
            named = self._plan_with_tree(plan.tree)
            uses_head = named.use_head and plan.stop_threshold is not None
            plan = dataclasses.replace(
                plan, drafter=named.drafter, use_head=uses_head, adaptive=plan.tree is not None
            )
            is_announced = any(
                other.slots == slots and earlier == plan
                for other, earlier in self._automatic_plans.items()
            )
            if not is_announced:
                say(reason)
            self._automatic_plans[workload] = plan
        return self._automatic_plans[workload]

    def steering(self, plan: Plan, slots: int, cost_estimate: CostEstimate) -> Steering:
        if plan.adaptive and isinstance(self.drafter, TreeDrafter):
            return AdaptiveSteering(plan, slots, self.measured(), cost_estimate)
        return Steering(plan, slots, can_draft=plan.tree is not None or plan.lookup)

    def decoder(self, plan: Plan, max_new_tokens: int) -> Decoder:
        """Returns the `Decoder`, the decoding loop, that follows `plan`."""
        check_plan(plan, self.drafter, self.head, "give the pipeline")
        drafter = None
        cheapness = (plan.draft_bits, plan.draft_vocabulary)
        if plan.tree is not None and self.drafter is not None:
            drafter = self._drafts.get(cheapness) or self.drafter.cheaper(*cheapness)
            self._drafts[cheapness] = drafter
        head = self.head if plan.use_head else None
        return make_decoder(self.target, drafter, plan, max_new_tokens=max_new_tokens, head=head)

    def resolve(
        self,
        plan: Plan | Mapping[str, Any] | None,
        batch: int,
        settings: Mapping[str, Any],
        *,
        seeded: bool = False,
        cache: CacheUse | None = None,
    ) -> Plan:
        """Returns the plan for a call: a starting plan, with the user's `settings` overriding its fields.

        The start is `plan` if there is one. Otherwise it is the automatic plan, unless `settings` name a tree.

        Args:
            seeded: whether a row's sampled tokens must depend on its seed alone, and not on the other rows in its
                batch.
            cache: how long the rows will be, if that is known.
        """
        if unknown := settings.keys() - PLAN_SETTINGS:
            raise InputTypeError(
                f"there is no setting {min(unknown)!r}; see help(Pipeline.generate)"
            )
        given = {
            name: value
            for name, value in settings.items()
            if value is not None and not is_word(value, "auto")
        }
        if self.draft is None and given.get("stop_threshold") is not None:
            raise InputError(
                "stop_threshold decides how far a draft goes; give the pipeline a draft, or leave it out"
            )
        # An engine may adapt a plan only if the user has set nothing that the engine would change.
        refuses_lookup = given.get("lookup") is False
        pinning = given.keys() - _KEEP_ADAPTIVE - ({"lookup"} if refuses_lookup else set())
        pins_plan = bool(pinning)
        implied: dict[str, object] = {"adaptive": False} if pins_plan else {}
        lacks_tree_attention = given.get("tree_attention") is False
        refuses_trees = is_word(given.get("tree"), "none") or lacks_tree_attention
        if plan is not None:
            if "tree" in given:
                implied["node_threshold"] = None  # The threshold was chosen for the old tree.
            if refuses_trees:
                implied["lookup"] = False
            return Plan.of(plan, **implied | given)
        if self.draft is not None and ("tree" in given or lacks_tree_attention):
            tree = Plan(tree=given.get("tree", "4x2x2")).tree
            return Plan.of(self._plan_with_tree(tree), **given)
        check_plan_settings(given)
        # With `tail_rows`, a row starts to speculate only once other rows have ended. Under most verifiers its tokens
        # would then depend on those rows, and not on its seed alone, so a seeded call may not use that.
        allows_tail = not seeded or is_drafter_invariant(given.get("verifier", INVARIANT_RULE))
        allows_lookup = not (pins_plan or refuses_trees or refuses_lookup)
        plan = self.automatic_plan(
            batch, cache, allows_tail=allows_tail, allows_lookup=allows_lookup
        )
        return Plan.of(plan, **implied | given)

    @property
    def drafter_name(self) -> str | None:
        """The drafter's class name, for plans and reports. It is None for a plain draft model, or with no draft."""
        return type(self.draft.state_owner).__name__ if isinstance(self.draft, Drafter) else None

    def _plan_with_tree(self, tree: str | None) -> Plan:
        name = self.drafter_name if tree else None
        return Plan(
            tree=tree, verifier=INVARIANT_RULE, use_head=bool(tree and self.head), drafter=name
        )
