"""From a pipeline's settings to a plan, and from a plan to the loop that follows it."""

import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from tqdm.auto import tqdm

from mcsd_jax.checkpoints.tokenizers import Tokenizer
from mcsd_jax.core.errors import InputError, InputTypeError
from mcsd_jax.decode.arguments import make_decoder
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.plan import OWN, Plan, best_verifier, is_word, shapes_itself
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.head import Head
from mcsd_jax.draft.network import Network
from mcsd_jax.models.protocol import Model
from mcsd_jax.models.shrink import keep_tokens, quantize
from mcsd_jax.planning import auto
from mcsd_jax.planning.doubts import Doubts
from mcsd_jax.planning.measure import measurement


def int8_copy(draft: Any) -> Any:
    """Of a draft model, or of a loaded drafter."""
    network = getattr(draft, "expander", None)
    return TreeDrafter(network.quantized()) if isinstance(network, Network) else quantize(draft)


@dataclasses.dataclass(frozen=True, eq=False)
class Planner:
    """Holds the models, and remembers the automatic plans and the cheaper drafts that it has made for them."""

    target: Model
    draft: Model | Drafter | None
    head: Head | None
    tokenizer: Tokenizer
    _automatic_plans: dict[int, Plan] = dataclasses.field(default_factory=dict, init=False)
    _drafts: dict[tuple[bool, int | None], Any] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def doubts(self) -> Doubts:
        return Doubts(self.draft)

    def automatic_plan(self, batch_size: int = 1) -> Plan:
        """What `tree="auto"` means at this batch size. The first use of each says on stderr what it is, and why."""
        if self.draft is None:
            return Plan()
        if shapes_itself(self.draft):
            return self._named(OWN)
        if batch_size not in self._automatic_plans:
            measured = measurement(self.target, self.draft, self.tokenizer, batch_size)  # type: ignore[arg-type]
            self.doubts.after_measuring(measured.acceptance)
            plan, reason = auto.choose(measured, use_head=self.head is not None)
            self._automatic_plans[batch_size] = dataclasses.replace(plan, drafter=self._named(plan.tree).drafter)
            if jax.process_index() == 0:
                tqdm.write(f"mcsd: {reason}", file=sys.stderr)
        return self._automatic_plans[batch_size]

    def decoder(
        self, plan: Plan, max_new_tokens: int, eos_ids: Sequence[int] | None = None, top_logprobs: int = 0
    ) -> Decoder:
        """The loop that follows `plan`."""
        drafts = plan.tree is not None
        if drafts and self.draft is None:
            raise InputError(f"the tree {plan.tree} needs a draft model; give the pipeline one, or leave the tree out")
        if plan.use_head and self.head is None:
            raise InputError("the plan uses an acceptance head; give the pipeline one with head=")
        draft = self._draft_for(plan.int8_draft, plan.draft_vocabulary) if drafts else None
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

    def _draft_for(self, int8: bool, vocabulary: int | None) -> Any:
        if not int8 and vocabulary is None:
            return self.draft
        if (int8, vocabulary) not in self._drafts:
            self._drafts[int8, vocabulary] = (
                int8_copy(self.draft) if vocabulary is None else keep_tokens(self._draft_for(int8, None), vocabulary)  # type: ignore[arg-type]
            )
        return self._drafts[int8, vocabulary]

    def resolve(self, plan: Plan | Mapping[str, Any] | None, batch: int, given: dict[str, Any]) -> Plan:
        """`plan`, or else the one that `given` implies, with the settings in `given` on top."""
        if is_word(given.get("tree"), "auto"):
            del given["tree"]
        named = Plan(**given)
        if self.draft is None and named.stop_threshold is not None:
            raise InputError("stop_threshold decides how far a draft goes; give the pipeline a draft, or leave it out")
        if not isinstance(plan, Plan | Mapping | None):
            raise InputTypeError(f"plan must be a mcsd.Plan, or its to_dict(); got {plan!r:.80}")
        if plan is not None:
            plan = plan if isinstance(plan, Plan) else Plan.from_dict({**plan, **given})
        elif self.draft is None or ("tree" not in given and named.tree_attention):
            plan = self.automatic_plan(batch)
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
