"""The mixer of a gated delta-net: a short convolution, and then a recurrent state."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mcsd_jax.kernels import delta_rule
from mcsd_jax.kernels.norm import rms_norm
from mcsd_jax.models.architecture import (
    Architecture,
    Axis,
    LayerWeights,
    Matrix,
    Modules,
    Plain,
    States,
    Step,
)
from mcsd_jax.models.cache.memories import StateMemory
from mcsd_jax.models.layers.dense import activation_named

# The convolution's inputs. For each key head, the channels are its query, its key and its values, concatenated.
Channels = Float[Array, "batch heads tokens channels"]


@dataclasses.dataclass(frozen=True)
class DeltaNet:
    """A gated delta-net layer, which is a form of linear attention.

    It ignores positions and takes the order of tokens from the mask, so a tree's nodes must come after their ancestors.
    """

    sizes: StateMemory
    activation: str

    rotary = None
    kv_source_layer = None

    def memory(self, architecture: Architecture, *, only_window: bool) -> StateMemory:
        return self.sizes

    def modules(self, architecture: Architecture) -> Modules:
        sizes = self.sizes
        width = Axis(None, architecture.width)
        each = sizes.key_dim, sizes.group * sizes.value_dim, sizes.group
        keys, values, scalars = (Axis("delta_heads", sizes.heads, size) for size in each)
        taps = Axis(None, 1), Axis(None, sizes.taps)
        return {
            "delta_query_key": Matrix(keys, width, pieces=("delta_query", "delta_key")),
            "delta_value": Matrix(values, width),
            "delta_gate": Matrix(values, width),
            "delta_rates": Matrix(scalars, width, pieces=("delta_decay", "delta_strength")),
            "query_taps": Plain((keys, *taps)),
            "key_taps": Plain((keys, *taps)),
            "value_taps": Plain((values, *taps)),
            "decay_log_scale": Plain((scalars,)),
            "decay_bias": Plain((scalars,)),
            "delta_norm": Plain((Axis(None, sizes.value_dim),)),
            "delta_out": Matrix(width, values),
        }

    def __call__(
        self, block: LayerWeights, x: States, step: Step
    ) -> tuple[States, tuple[Array, ...]]:
        batch, tokens, _ = x.shape
        sizes = self.sizes
        cache = (
            sizes.empty(1, batch, 0, x.dtype, block.placement) if step.cache is None else step.cache
        )
        state, history, pending = jax.tree.map(
            lambda array: array[0 if step.cache is None else step.layer],
            (cache.states, cache.history, cache.pending and cache.pending.entries),
        )
        # A masked token gets the weight 0, but 0 * NaN is NaN. So we zero a token that has a NaN here, and at the end
        # set the outputs to NaN only for the tokens that can see it.
        broken = ~jnp.isfinite(x).all(-1)
        x = jnp.where(broken[..., None], 0, x)
        query_key = block.delta_query_key(x)
        parts = query_key[:, :, 0], query_key[:, :, 1], block.delta_value(x)
        channels = jnp.concatenate([self._by_head(part) for part in parts], axis=-1)
        channels = block.placement.constrain(channels, "batch", "delta_heads")

        if step.mask is None and pending is None:
            earlier = jnp.concatenate([history, channels], axis=2)
            inputs = self._inputs(
                block, x, [earlier[:, :, tap : tap + tokens] for tap in range(sizes.taps)]
            )
            outputs, deltas = delta_rule.over_text(state, inputs)
            broken = jnp.cumsum(broken, axis=1) > 0
        else:
            mask = jnp.broadcast_to(
                jnp.tri(tokens, dtype=bool) & (True if step.mask is None else step.mask),
                (batch, tokens, tokens),
            )
            visible = mask
            writes = None
            if cache.pending is not None:
                visible = jnp.concatenate([cache.pending.visible, mask], axis=2)
                history = jnp.concatenate([history, pending.inputs], axis=2)
                writes = delta_rule.Writes(pending.keys, pending.deltas, pending.decays)
            inputs = self._inputs(
                block, x, _along_paths(jnp.concatenate([history, channels], 2), visible, sizes.taps)
            )
            outputs, deltas = delta_rule.over_tree(state, inputs, visible, writes)
            broken = (mask & broken[:, None]).any(-1)

        outputs = outputs.swapaxes(1, 2).reshape(batch, tokens, -1, sizes.value_dim)
        outputs = rms_norm(
            outputs, block.delta_norm(), epsilon=block.architecture.norm_epsilon, offset=0.0
        )
        branch = block.delta_out(
            outputs.reshape(batch, tokens, -1) * jax.nn.silu(block.delta_gate(x))
        )
        branch = jnp.where(broken[..., None], jnp.nan, branch)
        entries = inputs.keys, deltas, inputs.decays, channels
        return branch, entries

    def _inputs(self, block: LayerWeights, x: States, windows: list[Channels]) -> delta_rule.Inputs:
        """Computes the delta rule's inputs. `windows` holds what each tap of the convolution reads, oldest first."""
        sizes = self.sizes
        stored = (block.query_taps(), block.key_taps(), block.value_taps())
        taps = jnp.concatenate(
            [each.reshape(sizes.heads, 1, -1, sizes.taps) for each in stored], axis=2
        )
        terms = (each * taps[..., tap] for tap, each in enumerate(windows))
        mixed = activation_named(self.activation)(jnp.asarray(sum(terms)))
        queries, keys, values = jnp.split(mixed, [sizes.key_dim, 2 * sizes.key_dim], axis=-1)
        queries, keys = (
            each * jax.lax.rsqrt(jnp.square(each).sum(-1, keepdims=True) + 1e-6)
            for each in (queries, keys)
        )
        rates = block.delta_rates(x)
        decays = -jnp.exp(block.decay_log_scale()) * jax.nn.softplus(
            rates[:, :, 0] + block.decay_bias()
        )
        strengths = jax.nn.sigmoid(rates[:, :, 1])
        return delta_rule.Inputs(
            queries * sizes.key_dim**-0.5, keys, values, *map(self._by_head, (decays, strengths))
        )

    def _by_head(
        self, array: Float[Array, "batch tokens heads*dim"]
    ) -> Float[Array, "batch heads tokens dim"]:
        return array.reshape(*array.shape[:2], self.sizes.heads, -1).swapaxes(1, 2)


def _along_paths(
    channels: Channels, visible: Bool[Array, "batch tokens seen"], taps: int
) -> list[Channels]:
    """Gathers the causal convolution's inputs in a draft tree, where the tokens before a node are its ancestors.

    With 3 taps, the result holds the channels of each token's grandparent, of its parent, and of the token itself.

    `channels` begins with the `taps - 1` latest cached tokens, which every token can see.
    """
    visible = jnp.pad(visible, [(0, 0), (0, 0), (taps - 1, 0)], constant_values=True)
    distances = jax.lax.cumsum(visible.astype(jnp.int32), axis=2, reverse=True) - 1
    ancestors = (
        (visible & (distances == distance)).argmax(-1) for distance in reversed(range(taps))
    )
    return [
        jnp.take_along_axis(channels, each[:, None, :, None], axis=2, mode="clip")
        for each in ancestors
    ]
