"""How a pipeline speculates, and what it chooses when it is not told."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from mcsd_jax import hardware
from mcsd_jax.arrays import whole_number
from mcsd_jax.tree import DynamicTree, parse_tree
from mcsd_jax.verify import find_verifier

VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """Settings that change the speed, and which tokens a seed gives, but never their distribution.

    Attributes:
        tree: as text, or None for no draft model.
        verifier, stop_threshold, min_depth, tree_attention, lookup: as for `generate`.
        use_head: whether the pipeline's acceptance head decides where drafting stops.
        int8_draft: whether the draft is quantised first.
    """

    tree: str | None = None
    verifier: str = "without_replacement"
    stop_threshold: float | None = None
    min_depth: int = 2
    tree_attention: bool = True
    use_head: bool = False
    int8_draft: bool = False
    lookup: bool = False

    def __post_init__(self) -> None:
        find_verifier(self.verifier)
        whole_number(self.min_depth, "min_depth", least=1)
        if self.stop_threshold is not None and not 0 <= self.stop_threshold <= 1:
            raise ValueError(f"stop_threshold must be between 0 and 1, got {self.stop_threshold}")
        if self.tree is not None:
            object.__setattr__(self, "tree", str(parse_tree(self.tree)))

    def to_dict(self) -> dict[str, Any]:
        """For JSON, with the format's version."""
        return {"version": VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Plan":
        settings = dict(stored)
        if (version := settings.pop("version", VERSION)) != VERSION:
            raise ValueError(
                f"the plan has format version {version!r}, and this release reads {VERSION}; upgrade mcsd-jax"
            )
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in settings if name not in names]:
            raise ValueError(f"a plan has no setting {unknown[0]!r}; it has {', '.join(names)}")
        return cls(**settings)

    @classmethod
    def parse(cls, text: str) -> "Plan":
        """A tree, or the settings as JSON. A config file writes their names with dashes, and their values as text."""
        if not text.lstrip().startswith("{"):
            return cls(tree=text)
        try:
            given = {name.replace("-", "_"): value for name, value in json.loads(text).items()}
            typed = {
                name: json.loads(v)
                for name, v in given.items()
                if isinstance(v, str) and name not in ("tree", "verifier")
            }
        except json.JSONDecodeError:
            raise ValueError(
                f"cannot read the plan {text!r}; write it like {json.dumps({'tree': '4x2x2', 'use_head': True})}"
            ) from None
        return cls.from_dict(given | typed)

    def __str__(self) -> str:
        if self.tree is None:
            return "look-up drafts" if self.lookup else "plain decoding"
        notes = {
            "acceptance head": self.use_head,
            f"stop threshold {self.stop_threshold}": self.stop_threshold is not None,
            f"min depth {self.min_depth}": self.min_depth != Plan.min_depth,
            "look-up drafts": self.lookup,
            "int8 draft": self.int8_draft,
            "no tree attention": not self.tree_attention,
        }
        return ", ".join([f"tree {self.tree}", self.verifier, *(note for note, holds in notes.items() if holds)])


def default_plan(batch: int, *, can_quantize: bool) -> Plan:
    """The fastest plan known for this kind of device. Nodes are nearly free until the batch's rows use them up."""
    if hardware.on_cpu():
        tree = DynamicTree(size=min(max(16 // batch, 2), 8))
        return Plan(tree=str(tree), verifier="traversal", min_depth=1, int8_draft=can_quantize)
    # Here a draft call costs its launches rather than its width, so the tree is broad and shallow.
    return Plan(tree=str(DynamicTree(size=min(max(hardware.rows_at_full_speed() // batch, 4), 32), depth=5, beam=8)))
