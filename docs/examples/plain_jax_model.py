"""A model in plain JAX: a dataclass of arrays."""

import dataclasses

import jax
import jax.numpy as jnp

import mcsd_jax as mcsd


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PlainModel:
    embedding: jax.Array  # [vocab, width]
    position_embedding: jax.Array  # [context, width]
    projection: jax.Array  # [3, width, width]: query, key and value, of one head
    eos_ids = ()

    @classmethod
    def init(cls, key, vocab=32, context=64, width=16):
        keys = jax.random.split(key, 3)
        shapes = (vocab, width), (context, width), (3, width, width)
        return cls(
            *(0.4 * jax.random.normal(key, shape) for key, shape in zip(keys, shapes, strict=True))
        )

    @property
    def vocab_size(self):
        return len(self.embedding)

    @property
    def context_length(self):
        return len(self.position_embedding)

    def __call__(self, tokens, positions, mask, cache):
        x = self.embedding[tokens] + self.position_embedding[positions]
        queries, keys, values = jnp.einsum("btw,pwd->pbtd", x, self.projection)[:, :, None]
        attended = mcsd.attend(
            queries, keys, values, positions=positions, mask=mask, cache=cache, layer=0
        )
        return x + attended[:, 0], mcsd.KeyValues.stack([(keys, values)])

    def logits(self, hidden):
        return hidden @ self.embedding.T

    def init_cache(self, batch, capacity):
        return mcsd.Cache.empty(
            layers=1, batch=batch, heads=1, capacity=capacity, head_dim=self.embedding.shape[1]
        )
