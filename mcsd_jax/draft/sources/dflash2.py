"""DFlash 2: DFlash with a short convolution around each sublayer, and a selector that scores parent-child pairs.

The selector's score for a child depends only on its level and on its parent's token. So one pass of the network ranks
every edge of a tree, and each level costs only a few small products.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from mcsd_jax.draft.context import Context
from mcsd_jax.draft.sources.base import Frontier
from mcsd_jax.draft.sources.dflash import DFlash
from mcsd_jax.draft.sources.network import attention_input, stored_as
from mcsd_jax.kernels.quantized import static
from mcsd_jax.kernels.top_k import top_k
from mcsd_jax.models.architecture import States, Step
from mcsd_jax.models.cache.full import Cache
from mcsd_jax.models.layers.block import Block
from mcsd_jax.models.layout import Weight


class _Candidates(NamedTuple):
    """The top-k tokens of each tree level, with the vectors by which DFlash 2 rescores them for each parent.

    A candidate's score is its logit plus the dot product of its vector and the parent token's vector.
    """

    hidden: Float[Array, "batch levels width"]
    columns: Int[Array, "batch levels candidates"]
    logits: Float[Array, "batch levels candidates"]
    vectors: Float[Array, "batch levels candidates rank"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlash2(DFlash):
    """A DFlash 2 drafter: DFlash with short convolutions, and a "selector" that scores parent-child pairs of tokens.

    Its settings have the names that published configs give them.

    Attributes:
        conv_kernel_size: how many positions a convolution reads: each position itself, and those just before it.
        conv_group_size: the channels that share one input-dependent coefficient.
        selector_rank: the length of the vectors by which the selector scores a pair.
        selector_top_k: the candidates at each level. No other token is ever proposed there.
    """

    conv_kernel_size: int = static()
    conv_group_size: int = static()
    selector_rank: int = static()
    selector_top_k: int = static()

    def own_layout(self) -> dict[str, Weight]:
        width = self.architecture.width
        vocab = self.architecture.vocab_size
        taps = self.conv_kernel_size
        weights = super().own_layout()
        for conv in (
            f"{n}.{part}_conv" for n in range(len(self.causal)) for part in ("attention", "mlp")
        ):
            coefficients = 2 * taps * (width // self.conv_group_size)
            weights[f"{conv}.base.values"] = stored_as(f"layers.{conv}.base_kernel", 2, taps, width)
            weights[f"{conv}.weight"] = stored_as(
                f"layers.{conv}.kernel_projection.weight", coefficients, width
            )
        for role in ("predecessor", "successor"):
            weights[f"{role}.weight"] = stored_as(
                f"candidate_selector.{role}_codebook", vocab, self.selector_rank
            )
        weights["selector.weight"] = stored_as(
            "candidate_selector.hidden_projection.weight", self.selector_rank, width
        )
        return weights

    def run_layer(self, number: int, block: Block, x: States, step: Step) -> States:
        def attend(inputs: States) -> States:
            return block.layer.mixer(block, inputs, step)[0]

        def feed_forward(inputs: States) -> States:
            return block.layer.feed_forward(block, inputs, x)

        x += self._between_convolutions(
            f"{number}.attention_conv", attend, attention_input(block, x)
        )
        return x + self._between_convolutions(f"{number}.mlp_conv", feed_forward, block.ff_norm(x))

    def _between_convolutions(
        self, path: str, sublayer: Callable[[States], States], inputs: States
    ) -> States:
        """Runs `sublayer` with a convolution before it and one after. Both get their kernels from the `inputs`."""
        dynamic = self.linear(path)(inputs).reshape(*inputs.shape[:2], 2, self.conv_kernel_size, -1)
        kernels = (
            jnp.repeat(dynamic, self.conv_group_size, axis=-1) + self.weights[f"{path}.base.values"]
        )
        outputs = self.placement.constrain(sublayer(_convolve(inputs, kernels[:, :, 0])), "batch")
        return _convolve(outputs, kernels[:, :, 1])

    def begin(self, state: Cache, context: Context, depth: int, fed: int) -> _Candidates:  # type: ignore[override]
        hidden, logits = super().begin(state, context, depth, fed)
        logits, columns = top_k(logits, min(self.selector_top_k, logits.shape[-1]))
        tokens = columns if self.subset is None else self.subset.ids[columns]
        vectors = (
            self.linear("successor").rows(tokens) * self.linear("selector")(hidden)[:, :, None]
        )
        return _Candidates(hidden, columns, logits, vectors)

    def logits_by_level(self, work: PyTree) -> None:
        # DFlash 2 rescores a node's children by the node's own token, so the nodes of a level do not share their
        # logits.
        return None

    def expand(  # type: ignore[override]
        self, state: Cache, work: _Candidates, frontier: Frontier, context: Context
    ) -> tuple[Array, Array, _Candidates]:
        fed = frontier.tokens.shape[1]
        level = _Candidates(*(each[:, frontier.slot // fed, None] for each in work))
        parents = self.linear("predecessor").rows(frontier.tokens.clip(0))
        scores = level.logits + (parents[:, :, None] * level.vectors).sum(-1)
        covered = context.target.vocab_size if self.subset is None else len(self.subset.ids)
        spread = jax.vmap(
            lambda columns, scores: jnp.full((fed, covered), -jnp.inf).at[:, columns[0]].set(scores)
        )
        return jnp.repeat(level.hidden, fed, axis=1), spread(level.columns, scores), work


def _convolve(x: States, kernels: Float[Array, "batch rows taps width"]) -> States:
    """A causal convolution along the sequence, with a separate kernel at each position. The start is zero-padded."""
    rows, taps = kernels.shape[1:3]
    earlier = (jnp.pad(x, ((0, 0), (lag, 0), (0, 0)))[:, :rows] for lag in range(1, taps))
    return sum(
        (kernels[:, :, lag] * each for lag, each in enumerate(earlier, 1)), kernels[:, :, 0] * x
    )
