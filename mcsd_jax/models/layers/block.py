"""One layer, with its weights."""

from jaxtyping import PyTree

from mcsd_jax.core.sharding import Placement
from mcsd_jax.models.architecture import Architecture, Layer, States, Step
from mcsd_jax.models.layers.modules import Declared, Weights


class Block(Declared):
    """A mixer, then a feed-forward part, each added to the residual stream.

    The modules of both parts are direct attributes. Do not nest them: stored digests depend on the arrays' order.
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
        return x if self.layer.epilogue is None else self.layer.epilogue(self, x, step), entries

    def after_mixer(self, x: States, branch: States) -> States:
        if self.layer.parallel:  # The two branches share one all-reduce.
            return self._add(
                "ff", x, branch + self.layer.feed_forward(self, self._before("ff", x), x)
            )
        x = self._add("attention", x, branch)
        return self._add("ff", x, self.layer.feed_forward(self, self._before("ff", x), x))

    def _before(self, part: str, x: States) -> States:
        return getattr(self, f"{part}_norm")(x) if self.architecture.norm_inputs else x

    def _add(self, part: str, x: States, branch: States) -> States:
        branch = self.placement.constrain(branch, "batch")  # This is the branch's one all-reduce.
        x += (
            getattr(self, f"{part}_output_norm")(branch)
            if self.architecture.norm_outputs
            else branch
        )
        return getattr(self, f"{part}_norm")(x) if self.architecture.norm_sums else x
