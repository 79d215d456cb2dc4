"""Checks that a user's own model keeps the contract of `Model`."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from mcsd_jax.models.cache import groups
from mcsd_jax.models.protocol import Model, causal, placement_of, require_model
from mcsd_jax.system.errors import InputError, InputTypeError

_TOKENS = 6
_HALF = 3


def check_model(model: Model, *, tolerance: float | None = None) -> None:
    """Raises `ValueError`, naming the cause, unless `model` obeys masks and positions, and reads its cache rightly.

    Each test scores the same text in another way, and compares the logits with those of one causal pass.

    Args:
        tolerance: the largest gap allowed, as a share of the logits' range. The default is 1e-4, or 3e-2 for a
            16-bit KV cache.
    """
    require_model(model, "model")
    if not all(
        isinstance(leaf, jax.Array | np.ndarray | int | float) for leaf in jax.tree.leaves(model)
    ):
        raise InputTypeError(
            "model must be a pytree of arrays; register its class, as jax.tree_util.register_dataclass does"
        )
    if model.context_length < _TOKENS:
        raise InputError(
            f"the check needs a context of {_TOKENS} tokens, and the model has {model.context_length}"
        )
    cache = jax.eval_shape(
        lambda model: placement_of(model).run(_cache_type, model, batch=1), model
    )
    tolerance = tolerance or (3e-2 if cache.dtype.itemsize == 2 else 1e-4)
    found = jax.jit(lambda model: placement_of(model).run(_score_each_way, model, batch=1))(model)
    expected, decoyed, other_decoys, cached, pending = (
        np.asarray(logits, np.float32) for logits in found
    )
    if expected.shape != (1, _TOKENS, model.vocab_size) or not np.isfinite(expected).all():
        raise InputError(
            f"logits must be finite, of shape [batch, tokens, {model.vocab_size}]; got {expected.shape}"
        )
    for got, wanted, fault in (
        (
            decoyed,
            other_decoys,
            "does not obey the mask: a token that it hides changed the logits of others",
        ),
        (
            decoyed,
            expected,
            "does not obey positions: the logits changed when the same tokens stood at other indices",
        ),
        (
            cached,
            expected[:, _HALF:],
            "misreads its cache: return keys and values as `attend` got them, layer by layer",
        ),
        (
            pending,
            expected[:, _HALF:],
            "ignores `cache.pending`, which a draft needs: pass the cache to `attend` whole",
        ),
    ):
        gap = np.abs(got - wanted).max()
        if not gap <= tolerance * np.ptp(expected):  # A NaN fails too.
            raise InputError(f"the model {fault} (logits differ by {gap:.3g})")


def _cache_type(model: Model) -> jax.Array:
    """Returns a dummy array in the least precise dtype of the model's KV cache, which sets the checks' tolerance."""
    cache = model.init_cache(1, 1)
    found = groups.groups(cache)
    if not found:
        raise InputTypeError(
            f"init_cache must return a mcsd.Cache, as Cache.empty does; got {type(cache).__name__}"
        )
    dtypes = (jnp.dtype(getattr(group, "dtype", jnp.float32)) for group in found)
    return jnp.zeros(1, min(dtypes, key=lambda dtype: dtype.itemsize))


def _score_each_way(model: Model) -> tuple[jax.Array, ...]:
    """Returns one text's logits computed in five ways, which a correct model makes equal.

    The first is one causal pass. The next two mix in decoy tokens that the mask hides. The last two score the second
    half of the text, with the first half in the KV cache, and then in `cache.pending`, where a draft model holds the
    keys and values of unverified tokens.
    """
    text = np.random.default_rng(0).integers(model.vocab_size, size=(1, _TOKENS), dtype=np.int32)
    positions, mask = causal(1, _TOKENS)

    def logits(
        tokens: jax.Array, positions: jax.Array, mask: jax.Array, cache: PyTree
    ) -> jax.Array:
        return model.logits(model(tokens, positions, mask, cache)[0])

    def with_decoys(shift: int) -> jax.Array:
        """Returns the text's logits with a wrong token (a decoy) inserted before each real one, at the same position.

        The mask hides each decoy from every other token, so a correct model's logits do not change.
        """
        tokens = jnp.stack([(text + shift) % model.vocab_size, text], axis=-1).reshape(1, -1)
        index = np.arange(2 * _TOKENS)
        sees = (index[:, None] == index) | ((index % 2 == 1) & (index // 2 < index[:, None] // 2))
        return logits(tokens, positions.repeat(2, axis=1), jnp.asarray(sees[None]), None)[:, 1::2]

    head = slice(_HALF)
    tail = slice(_HALF, None)
    empty = model.init_cache(1, 2 * _TOKENS)
    _, entries = model(jnp.asarray(text[:, head]), positions[:, head], mask[:, head, head], empty)
    returned, taken = (
        [array.shape for array in jax.tree.leaves(each)]
        for each in (entries, groups.map_groups(lambda group: group.blank(_HALF), empty))
    )
    if returned != taken:
        raise InputError(
            f"the model returns keys and values of shapes {returned}, where its cache takes {taken}: "
            "[layers, batch, heads, tokens, dim]"
        )
    rest = jnp.asarray(text[:, tail]), positions[:, tail], mask[:, tail, tail]
    return (
        logits(jnp.asarray(text), positions, mask, None),
        with_decoys(1),
        with_decoys(2),
        logits(*rest, groups.append(empty, entries, jnp.full(1, _HALF, jnp.int32))),
        logits(*rest, groups.with_pending(empty, entries, positions[:, head], mask[:, tail, head])),
    )
