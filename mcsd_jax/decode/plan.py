"""How to speculate: the one object in which those settings travel."""

import dataclasses
import itertools
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mcsd_jax.core.arrays import as_array, whole_number
from mcsd_jax.core.tree import DynamicTree, parse_tree
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.verify import VERIFIERS, Verifier, find_verifier

VERSION = 1
OWN = "own"
COUPLED = "coupled"
_MOST_PLANS = 10_000
# These are stored only where they differ from the default, so that earlier releases read the plans without them.
_OPTIONAL = ("drafter", "tail_rows", "int4_draft", "node_threshold", "adaptive", "draft_forced")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """Settings that change the speed, but never the distribution of the output.

    All plans with the rule `coupled` give the same tokens for a seed. Under another rule, each plan gives its own.

    Attributes:
        tree: as text, or None (also written `"none"`) for no draft model, or `"own"` for a drafter's own shape.
        verifier, stop_threshold, min_depth, tree_attention, lookup: as for `generate`.
        use_head: whether the pipeline's acceptance head decides where drafting stops.
        int8_draft, int4_draft: whether the draft is quantised first, to 8 bits or to 4. The second outweighs the first.
        draft_vocabulary: if set, the draft proposes only this many of the lowest ids.
        node_threshold: a dynamic tree and look-up leave out nodes whose predicted chance of acceptance is under this.
        tail_rows: if set, a larger batch is decoded plainly, and only its last so many rows speculate. Unless the rule
            is `coupled`, what a seed gives a row then depends on when the other rows end.
        adaptive: whether an engine may change the thresholds, or fall back on plain decoding, as the work demands. It
            needs `coupled`, under which that changes no token. `generate` keeps to the plan as it is written.
        draft_forced: whether the tokens that a constraint forces are drafted, even with no tree. It needs `coupled`.
        drafter: the name of a `Drafter` that takes the place of a draft model, for reports.
    """

    tree: str | None = None
    verifier: str | Verifier = "without_replacement"
    stop_threshold: float | None = None
    min_depth: int = 2
    tree_attention: bool = True
    use_head: bool = False
    int8_draft: bool = False
    draft_vocabulary: int | None = None
    lookup: bool = False
    drafter: str | None = None
    tail_rows: int | None = None
    int4_draft: bool = False
    node_threshold: float | None = None
    adaptive: bool = False
    draft_forced: bool = True

    def __post_init__(self) -> None:
        if (rule := find_verifier(self.verifier)) == VERIFIERS.get(rule.name):
            object.__setattr__(self, "verifier", rule.name)
        elif rule.name in VERIFIERS:
            raise InputError(f"the rule's name {rule.name!r} is taken; give the Verifier another")
        whole_number(self.min_depth, "min_depth", least=1)
        for name in ("stop_threshold", "node_threshold"):
            value = as_array(
                0 if getattr(self, name) is None else getattr(self, name), name, np.float32
            )
            if value.shape or not 0 <= value <= 1:
                raise InputError(
                    f"a plan's {name} must be one number between 0 and 1, got {getattr(self, name)}"
                )
        for name in ("draft_vocabulary", "tail_rows"):
            if getattr(self, name) is not None:
                whole_number(getattr(self, name), name, least=1)
        if is_word(self.tree, "auto"):
            raise InputError(
                "a plan holds one tree, and 'auto' picks a whole plan; give it by itself, as tree=auto"
            )
        if self.tree is not None and not is_word(self.tree, OWN):
            object.__setattr__(
                self, "tree", None if is_word(self.tree, "none") else str(parse_tree(self.tree))
            )
        tree = None if self.tree in (None, OWN) else parse_tree(self.tree or "")
        if self.node_threshold and self.tree and not isinstance(tree, DynamicTree):
            raise InputError(
                f"node_threshold prunes a dynamic tree, and {self.tree} is not one; leave it out"
            )
        can_adapt = isinstance(tree, DynamicTree) or (
            tree is not None and tree.is_chain and not self.stop_threshold
        )
        if self.adaptive and not (can_adapt and self.verifier == COUPLED and self.tree_attention):
            raise InputError(
                "adaptive needs the rule coupled, tree attention, and a dynamic tree or a fixed chain"
            )

    @property
    def draft_bits(self) -> int | None:
        return 4 if self.int4_draft else 8 if self.int8_draft else None

    def to_dict(self) -> dict[str, Any]:
        """Returns the plan for JSON, with the format's version. A rule of your own is stored only by its name."""
        settings = vars(self) | {"verifier": find_verifier(self.verifier).name}
        left_out = [name for name in _OPTIONAL if bool(settings[name]) == bool(getattr(Plan, name))]
        return {
            "version": VERSION,
            **{name: value for name, value in settings.items() if name not in left_out},
        }

    @classmethod
    def of(cls, plan: object, **changes: Any) -> "Plan":
        """Returns a plan from a plan or from its `to_dict()`, with `changes` on top."""
        if not isinstance(plan, Plan | Mapping):
            raise InputTypeError(f"plan must be a mcsd.Plan, or its to_dict(); got {plan!r:.80}")
        return (
            dataclasses.replace(plan, **changes)
            if isinstance(plan, Plan)
            else cls.from_dict({**plan, **changes})
        )

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Plan":
        settings = dict(stored)
        if (version := settings.pop("version", VERSION)) != VERSION:
            raise InputError(
                f"the plan has format version {version!r}, and this release reads {VERSION}; upgrade mcsd-jax"
            )
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in settings if name not in names]:
            raise InputError(f"a plan has no setting {unknown[0]!r}; it has {', '.join(names)}")
        return cls(**settings)

    def __str__(self) -> str:
        if self.tree is None:
            return "look-up drafts" if self.lookup else "plain decoding"
        notes = {
            "acceptance head": self.use_head,
            f"stop threshold {self.stop_threshold}": self.stop_threshold is not None,
            f"node threshold {self.node_threshold}": self.node_threshold is not None,
            f"min depth {self.min_depth}": self.min_depth != Plan.min_depth,
            "look-up drafts": self.lookup,
            f"int{self.draft_bits} draft": self.draft_bits is not None,
            f"draft vocabulary {self.draft_vocabulary}": self.draft_vocabulary is not None,
            f"once the running rows are down to {self.tail_rows}": self.tail_rows is not None,
            "adaptive": self.adaptive,
            "no tree attention": not self.tree_attention,
        }
        shape = [f"drafter {self.drafter}"] * bool(self.drafter) + [f"tree {self.tree}"] * (
            self.tree != OWN
        )
        return ", ".join(
            [
                *shape,
                find_verifier(self.verifier).name,
                *(note for note, holds in notes.items() if holds),
            ]
        )


def is_word(tree: object, word: str) -> bool:
    return isinstance(tree, str) and tree == word  # An array would be compared element by element.


def parse_plans(text: str) -> list[Plan]:
    """Reads a tree, or settings as JSON, in which a list gives a plan for each of its values.

    A config file writes the settings' names with dashes, and their values as text.
    """
    if not text.lstrip().startswith("{"):
        return [Plan(tree=text)]

    def typed(name: str, value: Any) -> Any:
        return (
            json.loads(value)
            if isinstance(value, str) and name not in ("tree", "verifier", "drafter")
            else value
        )

    try:
        grid = {
            name.replace("-", "_"): [
                typed(name, each) for each in (value if isinstance(value, list) else [value])
            ]
            for name, value in json.loads(text).items()
        }
    except json.JSONDecodeError:
        example = json.dumps({"tree": "4x2x2", "use_head": True})
        raise InputError(f"cannot read the plan {text!r}; write it like {example}") from None
    whole_number(
        math.prod(map(len, grid.values())), "the number of plans", least=0, most=_MOST_PLANS
    )
    return [
        Plan.from_dict(dict(zip(grid, values, strict=True)))
        for values in itertools.product(*grid.values())
    ]
