"""The low-rank update that LoRA (Hu et al., arXiv 2106.09685) adds to a matrix."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from mcsd_jax.kernels.products import linear, precision


class Lora(nnx.Module):
    """Adds `alpha / rank * b @ a` to a matrix, or to each matrix in a stack of experts.

    Attributes:
        pieces: the parts of a fused matrix that are adapted. For example, `(1,)` means the values of `key_value`, and
            not its keys. Each has its own pair of factors. A matrix that is not fused has only the piece 0.
    """

    def __init__(
        self,
        a: Float[Array, "pieces *experts rank in"],
        b: Float[Array, "pieces *experts out rank"],
        alpha: float,
        pieces: tuple[int, ...],
    ) -> None:
        self.a = nnx.LoRAParam(a)
        self.b = nnx.LoRAParam(b)
        self.alpha = alpha
        self.pieces = pieces

    @property
    def rank(self) -> int:
        return self.b.get_value().shape[-1]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def added_to(
        self, outputs: Float[Array, "batch tokens *out"], inputs: Float[Array, "batch tokens in"]
    ) -> Float[Array, "batch tokens *out"]:
        """Returns the `outputs` that the base matrix gave for `inputs`, plus the adapter's update."""
        narrow = linear(inputs, self.a.get_value()) * self.scale
        updates = [linear(narrow[:, :, index], b) for index, b in enumerate(self.b.get_value())]
        if outputs.ndim == inputs.ndim:
            return outputs + updates[0]
        by_piece = dict(zip(self.pieces, updates, strict=True))
        unchanged = jnp.zeros_like(updates[0])
        return outputs + jnp.stack(
            [by_piece.get(piece, unchanged) for piece in range(outputs.shape[2])], axis=2
        )

    def as_matrices(self, count: int) -> Float[Array, "count *experts out in"]:
        """Returns the adapter's update in full, for each of the `count` matrices that the base weight fuses.

        The update is 0 for a matrix that is not adapted.
        """
        a = self.a.get_value()
        scales = self.scale * np.eye(count, dtype=np.float32)[:, self.pieces]
        return jnp.einsum(
            "cp,p...or,p...ri->c...oi", scales, self.b.get_value(), a, precision=precision(a)
        )
