"""A quick estimate of how often the target accepts a drafter's tokens, measured along one short built-in answer."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from mcsd_jax.core.noise import waiting_times
from mcsd_jax.core.processors import Prefix
from mcsd_jax.core.proposal import Drawing
from mcsd_jax.core.sampling import Sampling, fit_vocabulary
from mcsd_jax.core.tree import Tree
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.context import Context, sample_children
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.shapes.fixed import FixedShape
from mcsd_jax.draft.sources.base import Expander
from mcsd_jax.loading.drafter_configs import OURS
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.models.cache import groups
from mcsd_jax.models.prefill import Seen
from mcsd_jax.models.protocol import Model, Output, backbone, causal, feed, placement_of
from mcsd_jax.models.scoring import hidden_states
from mcsd_jax.system.hosts import to_host
from mcsd_jax.text.chat import Chat

# To estimate its acceptance, a drafter drafts from this many positions of the built-in answer, one per batch row.
_ROOTS = 32

_QUESTION = "What is an average, and how do I compute one in Python?"
_ANSWER = """An average is a single number that stands for a whole set of values. To find it, add the values together \
and divide the sum by how many there are. For example, the average of 4, 8 and 9 is 21 / 3 = 7.

```python
def average(numbers):
    return sum(numbers) / len(numbers)
```

Bear in mind that one unusual value can pull the result a long way, so the median is often a better guide."""


def estimate_acceptance(target: Model, drafter: TreeDrafter, tokenizer: Tokenizer) -> float:
    """Returns the chance that the target accepts the drafter's first candidate, at temperature 1.

    That chance is `sum(min(p, q))`, averaged over the built-in answer. It is rough, but tells a good drafter from a
    poor one. A drafter from `train_drafter` has a better figure on record, which is returned instead.
    """
    recorded = recorded_acceptance(drafter)
    if recorded is not None:
        return recorded
    expander = drafter.expander
    if not expander.models:
        return float(acceptance_by_root(target, [expander], tokenizer).mean())
    tokens, start = _trial_tokens(target, expander, tokenizer)
    placement = placement_of(target)
    # A draft model gives its logits along the whole text in one pass.
    with placement.auto_context():
        target, *models = placement.with_auto_axes((target, *expander.models))
        hidden = [hidden_states(model, jnp.asarray(tokens)) for model in (target, *models)]
        by_position = to_host(_overlap(target, *models, *hidden))
        return float(np.nan_to_num(by_position[0, start:]).mean())


def acceptance_by_root(
    target: Model, expanders: Sequence[Expander], tokenizer: Tokenizer
) -> Float[np.ndarray, "expanders roots"]:
    """Returns the chance that each drafter's first candidate is accepted, at several positions of the built-in answer.

    An `Expander` is a drafter's network. These are variants of one drafter, so one pass of the target serves them all.
    """
    tokens, start = _trial_tokens(target, expanders[0], tokenizer)
    placement = placement_of(target)
    roots = np.linspace(start, tokens.shape[1] - 1, _ROOTS).astype(np.int32)
    layers = sorted({layer for expander in expanders for layer in expander.layers})
    with placement.auto_context():
        # Outside `jit` the layers share one small program, which compiles far sooner than a whole model's.
        target, expanders = placement.with_auto_axes((target, list(expanders)))
        output = feed(target, jnp.asarray(tokens), causal(*tokens.shape)[0], None, None, layers)

        def overlap(expander: Expander) -> Float[np.ndarray, "roots"]:
            states = tuple(output.states[layers.index(layer)] for layer in expander.layers)
            own = output._replace(
                states=states, entries=output.entries if expander.reads_cache else None
            )
            return to_host(_drafter_overlap(target, expander, tokens, own, roots))

        return np.nan_to_num([overlap(expander) for expander in expanders])


def _trial_tokens(
    target: Model, expander: Expander, tokenizer: Tokenizer
) -> tuple[Int[np.ndarray, "1 width"], int]:
    """Returns the tokens of the built-in question and answer, cut to fit both models, and where the answer starts."""
    answer = sample_text(tokenizer)
    room = min(target.context_length, expander.context_length or 128, 128)
    tokens = np.array([Chat(tokenizer).encode(_QUESTION) + answer], np.int32)[:, -room:]
    return tokens, max(tokens.shape[1] - len(answer), 0)


def sample_text(tokenizer: Tokenizer) -> list[int]:
    """Returns real token ids to time calls on. Random ids would route an MoE model to other experts than text does."""
    return Chat(tokenizer, use_template=False).encode(_ANSWER)


def recorded_acceptance(drafter: Drafter | None) -> float | None:
    """Returns the acceptance that `train_drafter` measured on held-out texts, or None for a drafter from elsewhere."""
    return backbone(drafter).source.config.get(OURS, {}).get("acceptance")


def trial_context(target: Model, text: Prefix, cache: PyTree) -> Context:
    """Returns a `Context` for running a drafter without a decoder: at temperature 1, and stopping at its min depth."""
    batch = len(text.length)
    keys = jax.random.split(jax.random.key(0), batch)
    active = jnp.ones(batch, bool)
    return Context(
        target=target,
        cache=cache,
        text=text,
        active=active,
        sampling=jax.tree.map(jnp.asarray, Sampling().for_batch(batch)),
        stop_threshold=jnp.full(batch, -1.0),
        node_threshold=jnp.zeros(batch),
        drawing=Drawing.WITHOUT_REPLACEMENT,
        sampler=functools.partial(sample_children, keys, jnp.zeros(batch, jnp.int32)),
        noise=functools.partial(waiting_times, keys, active),
    )


@jax.jit
def _overlap(target: Model, draft: Model, target_hidden: Array, draft_hidden: Array) -> Array:
    both = (
        target.logits(target_hidden),
        fit_vocabulary(draft.logits(draft_hidden), target.vocab_size),
    )
    return jnp.minimum(*(jax.nn.softmax(logits.astype(jnp.float32)) for logits in both)).sum(-1)


@jax.jit
def _drafter_overlap(
    target: Model,
    expander: Expander,
    tokens: Int[Array, "1 width"],
    output: Output,
    roots: Int[Array, "roots"],
) -> Float[Array, "roots"]:
    """Returns the chance that one drafted token is accepted, `sum(min(p, q))`, at each of the positions `roots`.

    `output` is the target's output for the whole text.
    """
    drafter = TreeDrafter(expander, FixedShape(None, 1, Tree.chain(1), False))
    tokens, hidden, states = groups.repeated((tokens, output.hidden, output.states), len(roots))
    cache = None
    if output.entries is not None:
        cache = groups.append(target.init_cache(1, tokens.shape[1]), output.entries, roots[-1:])
        cache = groups.with_lengths(groups.repeated(cache, len(roots)), roots)
    text = Prefix(tokens, roots + 1, roots + 1)
    seen = Seen(target, text, causal(*tokens.shape)[0], roots, hidden, states)
    state = drafter.observe(drafter.init(*tokens.shape), seen)
    proposal, _ = drafter.propose(state, trial_context(target, text, cache))
    p = jax.nn.softmax(target.logits(output.hidden[:, roots])[0].astype(jnp.float32))
    return jnp.minimum(p, proposal.q[:, 0]).sum(-1)
