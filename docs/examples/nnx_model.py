"""A model in Flax NNX. A module is a pytree already."""

from flax import nnx

import mcsd_jax as mcsd


class NnxModel(nnx.Module):
    def __init__(self, rngs, vocab=32, context=64, width=16, heads=2, layers=2):
        self.vocab_size, self.context_length, self.eos_ids = vocab, context, ()
        self.heads, self.head_dim = heads, width // heads
        self.embed = nnx.Embed(vocab, width, rngs=rngs)
        self.embed_position = nnx.Embed(context, width, rngs=rngs)
        self.projections = nnx.List(
            nnx.LinearGeneral(width, (3, heads, self.head_dim), rngs=rngs) for _ in range(layers)
        )
        self.output = nnx.Linear(width, vocab, rngs=rngs)

    def __call__(self, tokens, positions, mask, cache):
        x, entries = self.embed(tokens) + self.embed_position(positions), []
        for layer, project in enumerate(self.projections):
            # Each is [batch, heads, tokens, dim].
            queries, keys, values = project(x).transpose(2, 0, 3, 1, 4)
            attended = mcsd.attend(
                queries, keys, values, positions=positions, mask=mask, cache=cache, layer=layer
            )
            x += attended.swapaxes(1, 2).reshape(x.shape)
            entries.append((keys, values))
        return x, mcsd.KeyValues.stack(entries)

    def logits(self, hidden):
        return self.output(hidden)

    def init_cache(self, batch, capacity):
        layers = len(self.projections)
        return mcsd.Cache.empty(
            layers=layers, batch=batch, heads=self.heads, capacity=capacity, head_dim=self.head_dim
        )
