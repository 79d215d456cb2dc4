"""The shape of a draft: which node hangs from which."""

import dataclasses
import itertools
import json
import operator
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

from mcsd_jax.system.errors import InputError, InputTypeError

MAX_NODES = 1024
MAX_DEPTH = 64


@dataclasses.dataclass(frozen=True, init=False)
class Tree:
    """A fixed tree of candidates. Node 0 is the root: the last token already emitted.

    `Tree([-1, 0, 0, 1])` gives the root two children, and the first of them one. A parent comes before its
    children, and siblings are tried in the order listed. Nodes are renumbered level by level.
    """

    parents: tuple[int, ...]

    def __init__(self, parents: Iterable[int]) -> None:
        listed = _integers(parents)
        if not listed or listed[0] != -1:
            raise InputError(
                f"tree: a list of parents starts with -1, for the root; got {listed[:8]}"
            )
        _check_size(len(listed))
        children: list[list[int]] = [[] for _ in listed]
        for node, parent in enumerate(listed[1:], start=1):
            if not 0 <= parent < node:
                raise InputError(
                    f"tree: node {node} has parent {parent}; a parent must be an earlier node"
                )
            children[parent].append(node)
        order = [0]
        renumbered = [-1]
        for index, node in enumerate(order):
            order += children[node]
            renumbered += [index] * len(children[node])
        object.__setattr__(self, "parents", tuple(renumbered))
        if self.depth > MAX_DEPTH:
            raise InputError(f"tree is {self.depth} levels deep; the limit is {MAX_DEPTH}")

    @classmethod
    def from_k_config(cls, branching: Iterable[int]) -> "Tree":
        """Builds the MCSD paper's k-configuration: every node of level `i` has `branching[i]` children."""
        parents = [-1]
        level = range(1)
        for count in _integers(branching):
            if count < 1:
                raise InputError(f"tree: every level needs at least 1 child per node, got {count}")
            _check_size(len(parents) + len(level) * count)
            parents += [parent for parent in level for _ in range(count)]
            level = range(level.stop, len(parents))
        return cls(parents)

    @classmethod
    def chain(cls, depth: int) -> "Tree":
        """Returns a tree with no branches, as in ordinary speculative decoding, which drafts `depth` tokens a round."""
        return cls.from_k_config(1 for _ in range(depth))

    @classmethod
    def parse(cls, tree: "Tree | str | Sequence[int]") -> "Tree":
        """Reads `"4x2x2"`, `(4, 2, 2)`, `"chain:5"`, or a list of parents such as `"[-1, 0, 0, 1]"`."""
        if isinstance(tree, Tree):
            return tree
        if isinstance(tree, str):
            if chain := re.fullmatch(r"chain:([0-9]{1,99})", tree):
                return cls.chain(int(chain[1]))
            if not re.fullmatch(
                r"\s*[\[(]?\s*-?[0-9]{1,99}(\s*[xX,]\s*-?[0-9]{1,99})*\s*,?\s*[\])]?\s*", tree
            ):
                raise InputError(
                    f"tree: cannot read {tree!r}; write it like '4x2x2', or as parents like '[-1,0,0,1]'"
                )
            tree = [int(number) for number in re.findall(r"-?[0-9]+", tree)]
        numbers = _integers(tree)
        if not numbers:
            raise InputError(
                "tree is empty; write it like '4x2x2', or pass no draft for plain decoding"
            )
        return cls(numbers) if numbers[0] == -1 else cls.from_k_config(numbers)

    @property
    def size(self) -> int:
        """Nodes that the target scores in a round, the root included."""
        return len(self.parents)

    @property
    def depth(self) -> int:
        """The number of levels below the root. A draft model is called once for each, in every round."""
        return self.depths[-1]

    @property
    def is_chain(self) -> bool:
        return self.size == self.depth + 1

    @cached_property
    def depths(self) -> tuple[int, ...]:
        """Each node's distance from the root."""
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        return tuple(depths)

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """Each node's place among its siblings."""
        return tuple(node - self.parents.index(parent) for node, parent in enumerate(self.parents))

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """Nodes in each level below the root."""
        return tuple(Counter(self.depths[1:]).values())

    def __str__(self) -> str:
        """Returns the shortest text that `parse` reads back."""
        children = Counter(self.parents)
        branching = [
            {children[n] for n in range(self.size) if self.depths[n] == level}
            for level in range(self.depth)
        ]
        if self.is_chain and self.depth > 4:
            return f"chain:{self.depth}"
        if branching and all(len(counts) == 1 for counts in branching):
            return "x".join(str(min(counts)) for counts in branching)
        return json.dumps(self.parents, separators=(",", ":"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicTree:
    """A tree that takes a new shape each round, spending its nodes where acceptance is likeliest.

    As text it is `"dynamic"`, or with settings `"dynamic:size=16,depth=6"`.

    Attributes:
        size: nodes that the target scores in a round, the root included.
        depth: the max number of draft calls in a round.
        beam: how many nodes of each level get children.
        children: how many candidate children are drawn for each of those nodes.
    """

    size: int = 8
    depth: int = 7
    beam: int = 2
    children: int = 4

    def __post_init__(self) -> None:
        limits = {
            "size": (2, MAX_NODES),
            "depth": (1, MAX_DEPTH),
            "beam": (1, 32),
            "children": (1, 32),
        }
        for name, (minimum, maximum) in limits.items():
            [value] = _integers([getattr(self, name)])
            if not minimum <= value <= maximum:
                raise InputError(
                    f"tree: {name} must be between {minimum} and {maximum}, which is the limit; got {value}"
                )
        object.__setattr__(self, "depth", min(self.depth, self.size - 1))

    def __str__(self) -> str:
        return "dynamic:" + ",".join(
            f"{name}={value}" for name, value in dataclasses.asdict(self).items()
        )


TreeLike = Tree | DynamicTree | str | Sequence[int]


def parse_tree(tree: TreeLike) -> Tree | DynamicTree:
    """Returns a fixed or a dynamic tree, from any way of writing one."""
    if isinstance(tree, DynamicTree):
        return tree
    if not (isinstance(tree, str) and tree.startswith("dynamic")):
        return Tree.parse(tree)
    if not re.fullmatch(r"dynamic([:,] *(size|depth|beam|children)=[0-9]{1,99})*", tree):
        raise InputError(
            f"tree: cannot read {tree!r}; write it like 'dynamic:size=8,depth=7,beam=2,children=4'"
        )
    return DynamicTree(**{name: int(value) for name, value in re.findall(r"(\w+)=([0-9]+)", tree)})


def _integers(values: Iterable[int]) -> list[int]:
    try:
        # Reading stops just past the limit, since the input may be endless and a longer list is refused anyway.
        return [operator.index(value) for value in itertools.islice(values, MAX_NODES + 1)]
    except TypeError:
        raise InputTypeError(
            f"tree must be a string like '4x2x2', whole numbers or a Tree; got {values!r}"
        ) from None


def _check_size(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise InputError(
            f"tree has over {MAX_NODES} nodes, which is the limit; use fewer children or levels"
        )
