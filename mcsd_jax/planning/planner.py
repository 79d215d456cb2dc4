"""From a pipeline's settings to a plan, and from a plan to the loop that follows it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from mcsd_jax.decode.arguments import cheaper, check_plan, make_decoder
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.plan import OWN, Plan, best_verifier, is_word, shapes_itself
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.head import Head
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.models.protocol import Model
from mcsd_jax.planning import auto
from mcsd_jax.planning.drafter_warnings import DrafterWarnings
from mcsd_jax.planning.measure import Measurement, measurement
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.notes import say

_TAIL_SHARE = 4  # a tail has at most this share of a batch's rows


@dataclasses.dataclass(frozen=True, eq=False)
class Planner:
    """Holds the models, and remembers the automatic plans and the cheaper drafts that it has made for them."""

    target: Model
    draft: Model | Drafter | None
    head: Head | None
    tokenizer: Tokenizer
    _automatic_plans: dict[tuple[int, bool], Plan] = dataclasses.field(default_factory=dict)
    _measured: dict[int, Measurement] = dataclasses.field(default_factory=dict)
    _drafts: dict[tuple[int | None, int | None], Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def drafter_warnings(self) -> DrafterWarnings:
        return DrafterWarnings(self.draft)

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
        if self.draft is None:
            return Plan()
        if shapes_itself(self.draft):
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

    def decoder(
        self, plan: Plan, max_new_tokens: int, eos_ids: Sequence[int] | None = None, top_logprobs: int = 0
    ) -> Decoder:
        """The loop that follows `plan`."""
        check_plan(plan, self.draft, self.head, "give the pipeline")
        draft = None if plan.tree is None else self._draft_for(plan.draft_bits, plan.draft_vocabulary)
        head = self.head if plan.use_head else None
        return make_decoder(
            self.target,
            draft,
            plan,
            max_new_tokens=max_new_tokens,
            eos_ids=eos_ids,
            head=head,
            top_logprobs=top_logprobs,
        )

    def _draft_for(self, bits: int | None, vocabulary: int | None) -> Any:
        if bits is None and vocabulary is None:
            return self.draft
        if (bits, vocabulary) not in self._drafts:
            self._drafts[bits, vocabulary] = cheaper(self.draft, bits, vocabulary)
        return self._drafts[bits, vocabulary]

    def resolve(
        self, plan: Plan | Mapping[str, Any] | None, batch: int, given: dict[str, Any], *, seeded: bool = False
    ) -> Plan:
        """`plan`, or else the one that `given` implies, with the settings in `given` on top."""
        if is_word(given.get("tree"), "auto"):
            del given["tree"]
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
        """For reports, unless the draft is a model."""
        return type(getattr(self.draft, "expander", self.draft)).__name__ if isinstance(self.draft, Drafter) else None

    def _named(self, tree: str | None) -> Plan:
        name = self.drafter_name if tree else None
        return Plan(tree=tree, verifier=best_verifier(tree), use_head=self.head is not None, drafter=name)
