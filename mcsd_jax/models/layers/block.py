"""One layer, with its weights."""

from jaxtyping import PyTree

from mcsd_jax.core.sharding import Placement
from mcsd_jax.models.architecture import Architecture, Layer, States, Step
from mcsd_jax.models.layers.modules import Declared, Weights


class Block(Declared):
    """One transformer layer: a mixer such as attention, then a feed-forward part, each added to the residual stream.

    The modules of both parts are direct attributes of the block. Do not nest them in sub-modules: that would reorder
    the pytree's leaves, and so change the weight digests in stored files.
    """

    def __init__(
        self,
        weights: Weights,
        path: str,
        architecture: Architecture,
        layer: Layer,
        placement: Placement,
    ) -> None:
        self.architecture = architecture
        self.layer = layer
        self.placement = placement
        super().__init__(weights, path, architecture, layer.modules(architecture))

    def __call__(self, x: States, step: Step) -> tuple[States, PyTree]:
        branch, entries = self.layer.mixer(self, self._before("attention", x), step)
        x = self.after_mixer(x, branch)
        if self.layer.epilogue is not None:
            x = self.layer.epilogue(self, x, step)
        return x, entries

    def after_mixer(self, x: States, branch: States) -> States:
        """Adds `branch`, such as attention's output, to the residual stream `x`, and runs the feed-forward part."""
        if self.layer.parallel:
            # Summing the attention and feed-forward outputs first lets them share one all-reduce on a mesh.
            feed_forward = self.layer.feed_forward(self, self._before("ff", x), x)
            return self._add("ff", x, branch + feed_forward)
        x = self._add("attention", x, branch)
        feed_forward = self.layer.feed_forward(self, self._before("ff", x), x)
        return self._add("ff", x, feed_forward)

    def _before(self, part: str, x: States) -> States:
        return getattr(self, f"{part}_norm")(x) if self.architecture.norm_inputs else x

    def _add(self, part: str, x: States, branch: States) -> States:
        # On a mesh, each device holds a partial sum of `branch`. This sharding constraint makes XLA all-reduce those
        # here.
        branch = self.placement.constrain(branch, "batch")
        if self.architecture.norm_outputs:
            branch = getattr(self, f"{part}_output_norm")(branch)
        x += branch
        return getattr(self, f"{part}_norm")(x) if self.architecture.norm_sums else x
