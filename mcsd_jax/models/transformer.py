"""The transformer that serves every model family, in Flax NNX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree

from mcsd_jax.core.arrays import standard_promotion
from mcsd_jax.core.sampling import fit_vocabulary
from mcsd_jax.core.sharding import Placement
from mcsd_jax.kernels.live_tokens import mark_padding
from mcsd_jax.models.architecture import Architecture, Step
from mcsd_jax.models.arrangement import Arrangement
from mcsd_jax.models.cache.memories import StateMemory
from mcsd_jax.models.layers.block import Block
from mcsd_jax.models.layers.lora import Lora
from mcsd_jax.models.layers.modules import Declared, Linear, Norm, Weights
from mcsd_jax.models.partition import annotate
from mcsd_jax.models.protocol import Backbone, Output, causal
from mcsd_jax.models.source import Source
from mcsd_jax.system.errors import InputError, InputTypeError

# The layers are a Python loop, since `lax.scan` over stacked weights copies each layer's and can be several times
# slower. Each kind of layer is still traced only once, because of this `jit`.
_run_block = jax.jit(Block.__call__)
_run_block_for_gradients = jax.jit(jax.checkpoint(Block.__call__))


class Transformer(nnx.Module, Backbone):
    """A decoder-only language model that meets the `Model` protocol. `load_model` and `from_params` make one."""

    def __init__(
        self, architecture: Architecture, weights: Weights, source: Source, placement: Placement
    ) -> None:
        def linear(path: str) -> Linear | None:
            return Linear(weights, path) if f"{path}.weight" in weights else None

        self.architecture = architecture
        self.source = source
        self.placement = placement
        self.eos_ids = source.eos_ids
        self.embedding = Linear(weights, "embedding")
        self.position_embedding = linear("position_embedding")
        self.project_in = linear("project_in")
        self.project_out = linear("project_out")
        by_layer = architecture.layer_embedding
        self.by_layer = by_layer and Declared(
            weights, "by_layer", architecture, by_layer.modules(architecture)
        )
        self.blocks = nnx.List(
            Block(weights, f"blocks.{number}", architecture, layer, placement)
            for number, layer in enumerate(architecture.layers)
        )
        self.final_norm = (
            Norm(weights, "final_norm", architecture) if architecture.final_norm else None
        )
        self.output = linear("output")
        annotate(self, architecture, placement)

    def _refuse_qwix(self, _: object) -> None:
        raise InputTypeError(
            "Qwix cannot see this model's matrix products, so it would change nothing; "
            "use mcsd.add_lora for an adapter, and mcsd.quantize for smaller weights"
        )

    # Qwix sets `qwix_path` on every module that it is applied to, so this setter catches any attempt.
    qwix_path = property(fset=_refuse_qwix)

    @property
    def vocab_size(self) -> int:
        return self.architecture.vocab_size

    @property
    def context_length(self) -> int:
        return self.architecture.context_length

    @property
    def depth(self) -> int:
        return len(self.blocks)

    @property
    def is_recurrent(self) -> bool:
        """Whether some layers keep a recurrent state in place of keys and values."""
        return any(
            isinstance(each, StateMemory) for each in Arrangement.of(self.architecture).members
        )

    @property
    def some_weights(self) -> PyTree:
        return self.embedding.weight.get_value()

    @property
    def keeps_zero_states(self) -> bool:
        architecture = self.architecture
        layers = (layer.modules(architecture) for layer in set(architecture.layers))
        last_matrices = (
            modules.get(name) for modules in layers for name in ("out", "down", "expert_down")
        )
        has_output_bias = any(getattr(matrix, "bias", False) for matrix in last_matrices)
        return not (architecture.layer_norm or self.is_recurrent or has_output_bias)

    @property
    def dtype(self) -> jnp.dtype:
        return self.embedding.weight.get_value().dtype

    @property
    def weights(self) -> dict[str, Any]:
        """All weights by path, for the constructor: the `base_weights`, and each LoRA adapter at `MODULE.lora`."""
        return self.base_weights | {f"{path}.lora": lora for path, lora in self.adapters.items()}

    @property
    def base_weights(self) -> dict[str, Any]:
        """Every weight except LoRA adapters, as an array or `Quantized`, by a path such as "blocks.0.query.weight"."""
        state = nnx.to_flat_state(nnx.state(self, nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))))
        return {".".join(map(str, path)): variable.get_value() for path, variable in state}

    @property
    def adapters(self) -> dict[str, Lora]:
        """The adapter of each matrix that has one, by the path of the matrix's module."""
        return {
            f"blocks.{number}.{name}": module.lora
            for number, block in enumerate(self.blocks)
            for name, module in vars(block).items()
            if isinstance(module, Linear) and module.lora is not None
        }

    def __call__(
        self,
        tokens: Int[Array, "batch tokens"],
        positions: Int[Array, "batch tokens"],
        mask: Bool[Array, "batch tokens tokens"] | None,
        cache: PyTree,
    ) -> tuple[Float[Array, "batch tokens width"], PyTree]:
        output = self.forward(tokens, positions, mask, cache, ())
        return output.hidden, output.entries

    @standard_promotion()
    def forward(
        self,
        tokens: Int[Array, "batch tokens"],
        positions: Int[Array, "batch tokens"],
        mask: Bool[Array, "batch tokens tokens"] | None,
        cache: PyTree,
        layers: tuple[int, ...],
        live: Bool[Array, "batch tokens"] | None = None,
    ) -> Output:
        architecture = self.architecture
        if not all(0 <= layer <= len(self.blocks) for layer in layers):
            raise InputError(
                f"layers must be between 0 and the model's {len(self.blocks)}, got {layers}"
            )
        # We build no causal mask for a model with recurrent layers, since they take a faster path when `mask` is None.
        if mask is None and not self.is_recurrent:
            mask = causal(*tokens.shape)[1]
        live = live if self.keeps_zero_states else None
        x = self.embed(tokens) * architecture.embedding_scale
        if self.project_in is not None:
            x = self.project_in(x)
        if self.position_embedding is not None:
            x += self.position_embedding.rows(positions + (architecture.position_offset or 0))
        if live is not None:
            x, live = mark_padding(x, live)
        rotaries = dict.fromkeys(layer.mixer.rotary for layer in architecture.layers)
        angles = {
            rotary: None if rotary is None else rotary.angles(positions) for rotary in rotaries
        }
        run = _run_block_for_gradients if cache is None else _run_block
        arrangement = Arrangement.of(architecture)
        embedded = None
        if architecture.layer_embedding is not None:
            embedded = self.placement.constrain(
                architecture.layer_embedding(self.by_layer, tokens, x), "batch"
            )
        entries: list[PyTree] = []
        states = [x]
        for number, block in enumerate(self.blocks):
            mixer = block.layer.mixer
            kv_source = mixer.kv_source_layer
            group, index = arrangement.place(cache, number if kv_source is None else kv_source)
            step = Step(
                positions,
                angles[mixer.rotary],
                mask,
                group,
                np.int32(index),  # type: ignore[arg-type]
                borrowed=None if kv_source is None else entries[kv_source],
                embedded=None if embedded is None else embedded[:, :, number],
                live=live,
            )
            x, added = run(block, x, step)
            entries.append(added)
            states.append(x)
        hidden = x if self.final_norm is None else self.final_norm(x)
        return Output(
            hidden, arrangement.stack(entries, self.dtype), tuple(states[layer] for layer in layers)
        )

    with_states = forward

    def embed(self, tokens: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens width"]:
        """Returns the tokens' rows of the embedding table, before any scale."""
        return self.placement.constrain(self.embedding.rows(tokens), "batch")

    @standard_promotion()
    def logits(
        self, hidden: Float[Array, "batch tokens width"]
    ) -> Float[Array, "batch tokens vocab"]:
        return self._logits(hidden, self.architecture.logit_softcap)

    def uncapped_logits(
        self, hidden: Float[Array, "batch tokens width"]
    ) -> Float[Array, "batch tokens vocab"]:
        return self._logits(hidden, None)

    def init_cache(self, batch: int, capacity: int) -> PyTree:
        """Returns an empty `Cache`, or a tuple of one for each kind of layer. Sliding layers cache only a window."""
        return Arrangement.of(self.architecture).empty(batch, capacity, self.dtype, self.placement)

    def _logits(self, hidden: Array, cap: float | None) -> Array:
        if self.project_out is not None:
            hidden = self.project_out(hidden)
        logits = (self.embedding if self.output is None else self.output)(hidden)
        if cap is not None:
            logits = cap * jnp.tanh(logits / cap)
        # On a mesh, each device computes its share of the vocabulary. We then gather the logits once, so that sampling
        # needs no collectives.
        logits = self.placement.constrain(logits, "batch", None, "vocab")
        logits = self.placement.constrain(logits, "batch")
        # `keep_tokens` may have cut the output layer to the commonest tokens, so we pad the logits to the whole
        # vocabulary.
        return fit_vocabulary(logits, self.vocab_size)


def require_transformer(model: object, name: str) -> None:
    """Raises unless `model` is our own `Transformer`. We cannot save, adapt or quantise the weights of a user's own
    class.
    """
    if not isinstance(model, Transformer):
        raise InputTypeError(
            f"{name} must come from load_model or from_params, got a {type(model).__name__}"
        )
