"""The contract of an acceptance rule."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.core.functions import Function
from mcsd_jax.core.proposal import Drawing, Proposal
from mcsd_jax.system.errors import InputError, InputTypeError


class Verdict(NamedTuple):
    """What an acceptance rule decides for one row's tree.

    Attributes:
        node: the end of the accepted path; the root if nothing was accepted.
        distribution: the distribution from which the token after that path is drawn.
        odds: for each node, the probability of its random accept-or-reject test, which is `coin < odds` for a uniform
            random number `coin`. It is 0 if the rule ignored that node's coin. A rule may use a coin in no other way,
            and may not use the root's. `check_verifier` relies on that.
    """

    node: Int[Array, ""]
    distribution: Float[Array, "vocab"]
    odds: Float[Array, "nodes"]


@dataclasses.dataclass(frozen=True)
class _StaticParts:
    """The parts of a `Verifier` that are not arrays. Rules whose static parts are equal share a compiled program."""

    drawing: Drawing
    judge: Function[Verdict]
    name: str = dataclasses.field(compare=False)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Verifier:
    """An acceptance rule, under which the output follows the target's distribution `p`, whatever was drafted.

    Attributes:
        drawing: how the drafter must draw siblings: a `Drawing`, or its name, such as "with_replacement".
        judge: the function that applies the rule. It maps one row's `Proposal`, `p` at each node, and a uniform random
            number (a "coin") for each node to a `Verdict`. The caller supplies the randomness, so a test can enumerate
            it. If it is a `jax.tree_util.Partial`, its floats and arrays are traced, so that changing them does not
            recompile.
        name: what plans and reports call the rule; by default the name of the function `judge`.
    """

    drawing: Drawing
    judge: Callable[[Proposal, Float[Array, "nodes vocab"], Float[Array, "nodes"]], Verdict]
    name: str = dataclasses.field(default="", compare=False)

    def __post_init__(self) -> None:
        drawing: Drawing | None = self.drawing
        if isinstance(self.drawing, str):
            drawing = Drawing.__members__.get(self.drawing.upper())
        if not isinstance(drawing, Drawing):
            names = ", ".join(Drawing.__members__).lower()
            raise InputError(f"a Verifier's drawing must be one of {names}; got {self.drawing!r}")
        if not callable(self.judge):
            raise InputTypeError(f"a Verifier's judge must be a function, got {self.judge!r}")
        object.__setattr__(self, "drawing", drawing)
        object.__setattr__(self, "name", self.name or _name_of(self.judge))

    def tree_flatten(self) -> tuple[Sequence[object], _StaticParts]:
        judge = Function.of(self.judge)
        return judge.numbers, _StaticParts(
            self.drawing, dataclasses.replace(judge, numbers=()), self.name
        )

    @classmethod
    def tree_unflatten(cls, static: _StaticParts, numbers: Sequence[Array]) -> "Verifier":
        judge = dataclasses.replace(static.judge, numbers=tuple(numbers))
        # JAX may unflatten with placeholder objects as leaves, which the next flatten would not recognise as numbers.
        # So if the rule's function has any numbers, it stays wrapped in a `Function`, which records which leaves those
        # are.
        return cls(static.drawing, judge if numbers else judge.assembled(), static.name)


def _name_of(judge: Callable[..., Verdict]) -> str:
    """Returns a function's name, and for a partial its numbers too, as in `lenient(lenience=0.5)`."""
    if not isinstance(judge, functools.partial):
        return getattr(judge, "__name__", "own rule")
    numbers = [f"{value:g}" for value in judge.args if isinstance(value, int | float)]
    numbers += [
        f"{name}={value:g}"
        for name, value in judge.keywords.items()
        if isinstance(value, int | float)
    ]
    return f"{_name_of(judge.func)}({', '.join(numbers)})"


def ratio(numerator: Array, denominator: Array) -> Array:
    """Returns `numerator / denominator`, and 0 where the denominator is not positive."""
    return jnp.where(denominator > 0, numerator / jnp.where(denominator > 0, denominator, 1.0), 0.0)


def residual(p: Float[Array, "vocab"], q: Float[Array, "vocab"]) -> Float[Array, "vocab"]:
    """Returns the distribution to sample once a token drawn from `q` is rejected: `max(p - q, 0)`, normalised."""
    excess = jnp.maximum(p - q, 0.0)
    # If `p` exceeds `q` nowhere, the two are equal and only rounding caused the rejection, so `p` itself is returned.
    return jnp.where(excess.sum() > 0, ratio(excess, excess.sum()), p)


def without(q: Float[Array, "vocab"], token: Int[Array, ""]) -> Float[Array, "vocab"]:
    """Returns `q` with `token` set to 0 and the rest renormalised: what the next sibling is drawn from."""
    rest = jnp.where(jnp.arange(q.size) == token, 0.0, q)
    return ratio(rest, rest.sum())
