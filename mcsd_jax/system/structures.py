"""A pytree's structure, in a form that is safe to use as a cache key."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """A `PyTreeDef` that equals another only if their nodes have the same classes.

    On jax 0.10, two registered dataclasses with the same fields have equal `PyTreeDef`s, and only their hashes differ.
    Editing a class in a notebook makes such a pair, and the new class must not run the old one's program.
    """

    treedef: jax.tree_util.PyTreeDef

    def __hash__(self) -> int:
        return hash(self.treedef)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure):
            return NotImplemented
        return self is other or (hash(self) == hash(other) and self.treedef == other.treedef)
