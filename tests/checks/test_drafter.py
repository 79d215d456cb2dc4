"""`check_drafter` catches each way to misuse the drafter's contract, and names it."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import pytest

import mcsd_jax as mcsd
from mcsd_jax.checks import drafter as checks
from tests import tiny

pytestmark = pytest.mark.slow  # each drafter compiles programs of its own
FIXED, SAMPLED, VOID = mcsd.Kind.FIXED, mcsd.Kind.SAMPLED, mcsd.Kind.VOID


def target():
    return tiny.model(vocab=4, layers=1)


def distribution(context):
    return context.distribution(jnp.tile(jnp.arange(4.0), (len(context.root), 1, 1)))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Chain(mcsd.Drafter):
    """Draws a chain of two tokens, and lets `edit` spoil the proposal."""

    edit: Callable = lambda proposal, state, context: (proposal, None)
    first_state: Callable = lambda batch: jnp.zeros(batch, jnp.int32)
    next_state: Callable = lambda state, seen: state + (seen.path is not None)  # counts the rounds
    size: int = 3
    depth: int = 2

    def init(self, batch, capacity):
        return self.first_state(batch)

    def observe(self, state, seen):
        return self.next_state(state, seen)

    def propose(self, state, context):
        drawn = [context.draw(distribution(context), step) for step in range(2)]
        tokens = jnp.concatenate([context.root, *(each.tokens[:, 0] for each in drawn)], axis=1)
        kinds = jnp.concatenate(
            [jnp.full_like(context.root, FIXED), *(each.kinds[:, 0] for each in drawn)], axis=1
        )
        q = jnp.concatenate([each.q for each in drawn], axis=1)
        return self.edit(mcsd.Proposal.of(mcsd.Tree.chain(2), tokens, kinds, q), state, context)


def changing(**changes):
    def edit(proposal, state, context):
        changed = {name: change(getattr(proposal, name)) for name, change in changes.items()}
        return dataclasses.replace(proposal, **changed), None

    return Chain(edit)


def copying(kind, longest):
    """Proposes the token that followed an earlier match of the text's last few tokens, where there is a match."""

    def follower(tokens, length):
        ends, back = jnp.arange(len(tokens)), jnp.arange(longest)
        same = (tokens[ends[:, None] - back] == tokens[length - 1 - back]).all(1)
        same &= (ends >= longest - 1) & (ends < length - 1)
        return tokens[same.argmax() + 1], same.any()

    def edit(proposal, state, context):
        token, found = jax.vmap(follower)(context.text.tokens, context.text.length)
        tokens = proposal.tokens.at[:, 1].set(jnp.where(found, token, proposal.tokens[:, 1]))
        kinds = proposal.kinds.at[:, 1].set(jnp.where(found, kind, proposal.kinds[:, 1]))
        return dataclasses.replace(proposal, tokens=tokens, kinds=kinds), None

    return Chain(edit)


def test_copied_token_passes_if_it_is_marked_fixed():
    assert mcsd.check_drafter(copying(FIXED, 2), target()) is None


@pytest.mark.parametrize("longest", [1, 8])
def test_copied_token_that_is_marked_sampled_is_caught(longest):
    with pytest.raises(mcsd.InputError, match=r"is not exact: .* after the text \[.*FIXED"):
        mcsd.check_drafter(copying(SAMPLED, longest), target())


def test_fault_that_begins_in_the_third_round_is_caught():
    def edit(proposal, rounds, context):
        tokens = proposal.tokens.at[:, 1].multiply(rounds < 2)
        return dataclasses.replace(proposal, tokens=tokens), None

    with pytest.raises(mcsd.InputError, match="is not exact"):
        mcsd.check_drafter(Chain(edit), target())


def test_given_prompt_is_tried_too():
    def edit(proposal, state, context):
        return dataclasses.replace(
            proposal, tokens=proposal.tokens.at[:, 1:].multiply(context.root != 3)
        ), None

    with pytest.raises(mcsd.InputError, match=r"after the text \[1, 3\]"):
        mcsd.check_drafter(Chain(edit), target(), prompt=[1, 3])


MISUSES = {
    "a pair like": Chain(lambda proposal, *_: proposal),
    r"tokens must be signedinteger\[32, 3\]; got int32\[32, 2\]": changing(
        tokens=lambda tokens: tokens[:, 1:]
    ),
    "tokens must be .* got float32": changing(tokens=lambda tokens: tokens * 1.0),
    "ancestors must be bool.* got int32": changing(ancestors=lambda mask: mask.astype(jnp.int32)),
    r"q must be float32\[32, 3, 4\]": changing(q=lambda q: q[:, :2]),
    "draft_calls must be": changing(draft_calls=lambda calls: 2),
    "each kind must be": changing(kinds=lambda kinds: kinds.at[:, 2].set(5)),
    "node 0 must hold context.root": changing(tokens=lambda tokens: tokens.at[:, 0].set(3)),
    "lie in the target's vocabulary": changing(tokens=lambda tokens: tokens.at[:, 2].set(4)),
    "root's parent must be -1": changing(parents=lambda parents: parents.clip(0)),
    "parent must come before it": changing(parents=lambda parents: parents.at[:, 1].set(2)),
    "children of a VOID node": changing(kinds=lambda kinds: kinds.at[:, 1].set(VOID)),
    "ancestors must be its parent's": changing(ancestors=lambda mask: mask.at[:, 2, 1].set(False)),
    "depth of 1": dataclasses.replace(changing(bounds=lambda bounds: None), depth=1),
    "must sum to 1": changing(q=lambda q: 2 * q),
    "its own step": Chain(
        lambda proposal, _, context: (proposal, context.draw(distribution(context), 1))
    ),
    r"q of shape \[batch, nodes, vocab\]": Chain(
        lambda _, __, context: context.draw(distribution(context)[:, 0], 2)
    ),
    r"propose failed: .*\[batch, size\]": Chain(
        lambda p, *_: p.of(mcsd.Tree.chain(1), p.tokens, p.kinds, p.q)
    ),
    r"first axis .* shape \(2, 7\)": Chain(
        first_state=lambda batch: jnp.zeros((2, batch), jnp.int32)
    ),
    r"observe must return .* got float32": Chain(next_state=lambda state, seen: state + 0.5),
    "a size that counts the root": Chain(size=2),
}


@pytest.mark.parametrize("cause", MISUSES)
def test_misuse_is_named(cause):
    with pytest.raises(mcsd.InputError, match=cause):
        mcsd.check_drafter(MISUSES[cause], target())


def test_siblings_that_stand_apart_are_refused():
    parents, ancestors = [-1, 0, 1, 0], [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 0, 1]]

    def edit(proposal, state, context):
        tokens, rows = jnp.tile(context.root, 4), len(context.root)
        shape = (
            jnp.array([parents] * rows),
            jnp.full_like(tokens, FIXED),
            jnp.array([ancestors] * rows, bool),
        )
        return mcsd.Proposal(tokens, *shape, jnp.zeros((rows, 4, 4))), None

    with pytest.raises(mcsd.InputError, match="node 3: live siblings must stand together"):
        mcsd.check_drafter(Chain(edit, size=4), target())


@pytest.mark.parametrize("setting", ["int8_draft", "int4_draft"])
def test_quantised_draft_is_the_one_that_is_checked(monkeypatch, setting):
    def float_bytes(**settings):
        checked = []
        monkeypatch.setattr(
            checks, "_drafts_by_round", lambda decoder, *_: checked.append(decoder.drafter) or ()
        )
        mcsd.check_drafter(tiny.model(), tiny.model(), **settings)
        return sum(
            leaf.nbytes
            for leaf in jax.tree.leaves(checked)
            if getattr(leaf, "dtype", None) == jnp.float32
        )

    assert float_bytes(**{setting: True}) < float_bytes() / 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"int8_draft": True}, "cannot be quantised"),
        ({"tail_rows": 2}, "leave out tail_rows"),
        ({"use_head": True}, "head="),
        ({"tree": "2x2"}, "shapes its own"),
        ({"temperature": 1}, "no setting 'temperature'"),
    ],
)
def test_setting_that_cannot_take_effect_is_refused(settings, cause):
    with pytest.raises((mcsd.InputError, mcsd.InputTypeError), match=cause):
        mcsd.check_drafter(Chain(), target(), **settings)
