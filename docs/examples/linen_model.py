"""A model in Flax Linen: a pytree joins the module, which is static, to its parameters."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

import mcsd_jax as mcsd


class Network(nn.Module):
    vocab: int = 32
    context: int = 64
    width: int = 16

    def setup(self):
        self.embed = nn.Embed(self.vocab, self.width)
        self.embed_position = nn.Embed(self.context, self.width)
        self.project = nn.DenseGeneral((3, 1, self.width))

    def __call__(self, tokens, positions, mask, cache):
        x = self.embed(tokens) + self.embed_position(positions)
        # Each is [batch, heads, tokens, dim].
        queries, keys, values = self.project(x).transpose(2, 0, 3, 1, 4)
        attended = mcsd.attend(
            queries, keys, values, positions=positions, mask=mask, cache=cache, layer=0
        )
        return x + attended[:, 0], mcsd.KeyValues.stack([(keys, values)])

    def logits(self, hidden):
        return self.embed.attend(hidden)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LinenModel:
    variables: dict
    network: Network = dataclasses.field(metadata={"static": True})
    eos_ids = ()

    @classmethod
    def init(cls, key):
        network, token = Network(), jnp.zeros((1, 1), int)
        return cls(network.init(key, token, token, jnp.ones((1, 1, 1), bool), None), network)

    @property
    def vocab_size(self):
        return self.network.vocab

    @property
    def context_length(self):
        return self.network.context

    def __call__(self, tokens, positions, mask, cache):
        return self.network.apply(self.variables, tokens, positions, mask, cache)

    def logits(self, hidden):
        return self.network.apply(self.variables, hidden, method="logits")

    def init_cache(self, batch, capacity):
        return mcsd.Cache.empty(
            layers=1, batch=batch, heads=1, capacity=capacity, head_dim=self.network.width
        )
