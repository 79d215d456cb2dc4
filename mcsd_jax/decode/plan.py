"""`Plan`: all the settings that say how to speculate, checked once and then handed down whole."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mcsd_jax.core.arrays import as_array, whole_number
from mcsd_jax.core.tree import DynamicTree, Tree, TreeLike, parse_tree
from mcsd_jax.decode.plan_fields import PlanFields
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.verify import INVARIANT_RULE, VERIFIERS, Verifier, find_verifier, is_drafter_invariant

VERSION = 1
OWN = "own"  # This is the `tree` of a plan whose drafter shapes its own trees.
_MAX_PLANS = 10_000
# `to_dict` leaves these fields out while they have their defaults, so that an earlier release, which does not know
# them, can still read the plan.
_OPTIONAL = ("drafter", "tail_rows", "int4_draft", "node_threshold", "adaptive", "draft_forced")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(PlanFields):
    """Settings that change the speed, but never the distribution of the output.

    All plans with the verifier `coupled` give the same tokens for a seed. Under another verifier, the tokens for a seed
    differ from plan to plan.

    Attributes:
        tree: as text, or None (also written `"none"`) for no draft model, or `"own"` for a drafter's own shape.
        verifier, stop_threshold, min_depth, tree_attention, lookup: as for `generate`.
        use_head: whether the pipeline's acceptance head decides where drafting stops.
        int8_draft, int4_draft: whether the draft is quantised first, to 8 bits or to 4. If both are set, it gets 4.
        draft_vocabulary: if set, the draft proposes only this many of the lowest ids.
        node_threshold: a dynamic tree and look-up leave out nodes whose predicted chance of acceptance is under this.
        tail_rows: if set, a batch is decoded without speculation until only this many rows are still running. Unless
            the verifier is `coupled`, a row's tokens for a seed then depend on when the other rows end.
        adaptive: whether a running engine may change the thresholds, or fall back on plain decoding, as the acceptance
            and the load change. It needs `coupled`, under which that changes no token. `generate` ignores it.
        draft_forced: whether the tokens that a constraint forces are drafted, even with no tree. It needs `coupled`.
        drafter: the name of a `Drafter` that takes the place of a draft model, for reports.
    """

    def __post_init__(self) -> None:
        object.__setattr__(self, "verifier", _name_if_built_in(self.verifier))
        whole_number(self.min_depth, "min_depth", least=1)
        _check_threshold(self.stop_threshold, "stop_threshold")
        _check_threshold(self.node_threshold, "node_threshold")
        for name in ("draft_vocabulary", "tail_rows"):
            if getattr(self, name) is not None:
                whole_number(getattr(self, name), name, least=1)
        object.__setattr__(self, "tree", _canonical_text(self.tree))

        tree = self.parsed_tree
        is_dynamic = isinstance(tree, DynamicTree)
        if self.node_threshold and self.tree and not is_dynamic:
            raise InputError(
                f"node_threshold prunes a dynamic tree, and {self.tree} is not one; leave it out"
            )
        is_fixed_chain = isinstance(tree, Tree) and tree.is_chain and not self.stop_threshold
        can_adapt = (
            (is_dynamic or is_fixed_chain) and self.is_drafter_invariant and self.tree_attention
        )
        if self.adaptive and not can_adapt:
            raise InputError(
                "adaptive needs the rule coupled, tree attention, and a dynamic tree or a fixed chain"
            )

    @property
    def parsed_tree(self) -> Tree | DynamicTree | None:
        """The tree that the text in `tree` describes, or None if there is no tree or the drafter shapes its own."""
        if self.tree is None or self.tree == OWN:
            return None
        return _parse_once(self.tree)

    @property
    def is_drafter_invariant(self) -> bool:
        """Whether the verifier guarantees that a seed gives the same tokens, whatever the plan's other settings are."""
        return is_drafter_invariant(self.verifier)

    @property
    def draft_bits(self) -> int | None:
        """The bits to which the draft's weights are quantised, or None if they are used as they are."""
        if self.int4_draft:
            return 4
        return 8 if self.int8_draft else None

    def to_dict(self) -> dict[str, Any]:
        """Returns the plan for JSON, with the format's version. A custom `Verifier` is stored only by its name."""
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
        if isinstance(plan, Plan):
            return dataclasses.replace(plan, **changes)
        return cls.from_dict({**plan, **changes})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Plan":
        settings = dict(stored)
        version = settings.pop("version", VERSION)
        if version != VERSION:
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
        parts = []
        if self.drafter:
            parts.append(f"drafter {self.drafter}")
        if self.tree != OWN:
            parts.append(f"tree {self.tree}")
        parts.append(find_verifier(self.verifier).name)
        parts += [note for note, holds in notes.items() if holds]
        return ", ".join(parts)


_parse_once = functools.lru_cache(maxsize=1024)(parse_tree)


def _canonical_text(tree: TreeLike | None) -> str | None:
    """Returns the one way in which a plan writes `tree`, so that plans with the same tree compare equal."""
    if is_word(tree, "auto"):
        raise InputError(
            "a plan holds one tree, and 'auto' picks a whole plan; give it by itself, as tree=auto"
        )
    if tree is None or is_word(tree, "none"):
        return None
    if is_word(tree, OWN):
        return OWN
    return str(parse_tree(tree))


def _name_if_built_in(verifier: str | Verifier) -> str | Verifier:
    """Returns the name of a built-in verifier, and a user's own `Verifier` as it is."""
    rule = find_verifier(verifier)
    if rule == VERIFIERS.get(rule.name):
        return rule.name
    if rule.name in VERIFIERS:
        raise InputError(f"the rule's name {rule.name!r} is taken; give the Verifier another")
    return rule


def _check_threshold(threshold: float | None, name: str) -> None:
    if threshold is None:
        return
    value = as_array(threshold, name, np.float32)
    if value.shape or not 0 <= value <= 1:
        raise InputError(f"a plan's {name} must be one number between 0 and 1, got {threshold}")


def check_plan_settings(settings: Mapping[str, object]) -> None:
    """Raises if these overrides of an automatic plan are invalid, so that they fail before the plan is measured.

    The real plan is not known yet, so they are tried on a permissive one: a dynamic tree under `coupled`.
    """
    Plan.of(Plan(tree="dynamic", verifier=INVARIANT_RULE), **settings)


def is_word(tree: object, word: str) -> bool:
    """Returns whether `tree` is the string `word`. A plain `==` would compare an array element by element."""
    return isinstance(tree, str) and tree == word


def parse_plans(text: str) -> list[Plan]:
    """Reads the plans that one value of `--compare` names: a tree such as `4x2x2`, or a plan's settings as JSON.

    A list gives a plan for each of its values, so `{"tree": ["2x2", "4x2"]}` is two plans. A config file writes the
    settings' names with dashes, and their values as text, so both are accepted too.
    """
    if not text.lstrip().startswith("{"):
        return [Plan(tree=text)]

    def typed(name: str, value: object) -> object:
        if isinstance(value, str) and name not in ("tree", "verifier", "drafter"):
            return json.loads(value)
        return value

    grid = {}
    try:
        for name, given in json.loads(text).items():
            values = given if isinstance(given, list) else [given]
            grid[name.replace("-", "_")] = [typed(name, value) for value in values]
    except json.JSONDecodeError:
        example = json.dumps({"tree": "4x2x2", "use_head": True})
        raise InputError(f"cannot read the plan {text!r}; write it like {example}") from None
    whole_number(
        math.prod(map(len, grid.values())), "the number of plans", least=0, most=_MAX_PLANS
    )
    return [
        Plan.from_dict(dict(zip(grid, values, strict=True)))
        for values in itertools.product(*grid.values())
    ]
