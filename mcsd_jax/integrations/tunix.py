"""A rollout engine for Tunix."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int
from tunix.rl.rollout import base_rollout

from mcsd_jax.core.sampling import Sampling
from mcsd_jax.core.sharding import Axes
from mcsd_jax.decode.generate import generate
from mcsd_jax.decode.result import Result
from mcsd_jax.draft.base import Drafter
from mcsd_jax.integrations.tunix_actor import base_params, family_of, with_adapter_of
from mcsd_jax.models.layers.lora import Lora
from mcsd_jax.models.params import from_params
from mcsd_jax.models.protocol import Model, causal
from mcsd_jax.models.scoring import logits, logprobs
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import to_host

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from tunix.generate.tokenizer_adapter import TokenizerAdapter

_TRIAL_FACTOR_SCALE = 0.02


class SpeculativeRollout(base_rollout.BaseRollout):
    """Generates Tunix's rollouts by speculative decoding.

    Give a `functools.partial` of it as a cluster config's `rollout_engine`. Tunix adds the first four arguments.

    Args:
        config: the actor's `transformers` config, or the contents of its `config.json`.
        draft: a draft model or a drafter. You may replace this attribute, as with what `refresh_draft` returns.
        axes: as for `load_model`; by default the mesh's "tp" splits the model, and its other axes the batch.
        options: any further arguments of `generate`, such as `slots` and `plan`.

    Attributes:
        target: the engine's copy of the actor, as of the last time that Tunix synced the weights.
        latest: the `Result` of the last call of `generate`.
    """

    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: "TokenizerAdapter",
        mesh: Mesh,
        rollout_config: base_rollout.RolloutConfig,
        config: "Mapping[str, Any] | PretrainedConfig",
        draft: Model | Drafter | None = None,
        axes: Axes | None = None,
        **options: Any,
    ) -> None:
        family_of(rollout_actor)  # This refuses an unknown model before anything is compiled.
        if not all(
            leaf.devices() <= set(mesh.devices.flat)
            for leaf in jax.tree.leaves(nnx.state(rollout_actor))
        ):
            raise InputError(
                "the actor is on other devices than the rollout's mesh; give both roles one mesh"
            )
        names = mesh.axis_names
        axes = axes or {
            "data": [name for name in names if name != "tp"],
            "model": "tp" if "tp" in names else None,
        }
        placing: Mapping[str, Any] = {"mesh": mesh, "axes": axes} if mesh.size > 1 else {}
        graph, state = nnx.split(rollout_actor)

        @jax.jit
        def base_of(state: nnx.State) -> Transformer:
            params = base_params(nnx.merge(graph, state))
            return from_params(config, params, dtype=rollout_config.data_type, **placing)

        @jax.jit
        def adapter_of(state: nnx.State, base: Transformer) -> dict[str, Lora]:
            return with_adapter_of(nnx.merge(graph, state), base).adapters

        self._actor = rollout_actor
        self._tokenizer = tokenizer
        self._options = options
        self._temperature = rollout_config.temperature
        self._calls = itertools.count()
        self._base_of = base_of
        self._adapter_of = adapter_of
        self._base = base_of(state)
        self.target = self._adapted(state)
        self.draft = draft
        self.latest: Result | None = None
        trial = _with_random_adapter(state)
        _require_alike(self._adapted(trial), nnx.merge(graph, trial))

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: base_rollout.RolloutConfig,
        prompt_token_ids: Sequence[Sequence[int]] | None = None,
        **_: object,
    ) -> base_rollout.RolloutOutput:
        settings = rollout_config
        if settings.beam_size or settings.return_logits or settings.num_logprobs > 1:
            raise InputError(
                "this engine has no beam_size, return_logits or num_logprobs; leave those out of the config"
            )
        rows = [tuple(row) for row in prompt_token_ids or map(self._encode, prompts or ())]
        lengths = np.array([len(row) for row in rows])
        width = settings.max_prompt_length
        if lengths.max() > width:
            raise InputError(
                f"a prompt has {lengths.max()} tokens; raise max_prompt_length, which is {width}"
            )
        padded = np.array(
            [[self.pad_id()] * (width - len(row)) + list(row) for row in rows], np.int32
        )
        # Tunix repeats each prompt once for each sample. We undo that, so that a group's samples share one prefill.
        samples = math.gcd(*(len(list(group)) for _, group in itertools.groupby(rows)))
        seed = 0 if settings.seed is None else settings.seed
        key = jax.random.key(seed) if isinstance(seed, int) else seed
        if settings.top_p is None:  # Tunix decodes greedily when it is given no top_p.
            sampling = Sampling(temperature=0)
        else:
            top_k = max(settings.top_k or 0, 0)
            sampling = Sampling(temperature=settings.temperature, top_p=settings.top_p, top_k=top_k)
        result = generate(
            self.target,
            self.draft,
            padded[::samples],
            attention_mask=np.arange(width) >= width - lengths[::samples, None],
            samples=samples,
            key=jax.random.fold_in(key, next(self._calls)),
            max_new_tokens=settings.max_tokens_to_generate,
            sampling=sampling,
            eos_ids=settings.eos_tokens or [self.eos_id()],
            **self._options,
        )
        self.latest = result
        chances = result.sampling_logprobs
        if settings.return_logprobs and (settings.top_p != 1 or (settings.top_k or 0) > 0):
            # Tunix's importance ratios need the probabilities before top-k and top-p, so we score the answers again.
            completions = jnp.where(result.tokens < 0, self.pad_id(), result.tokens)
            chances = _scored(
                self.target, padded, completions, self.pad_id(), settings.temperature or 1.0
            )
        tokens, chances, counts = to_host((result.tokens, chances, result.lengths))
        answers = [row[:count] for row, count in zip(tokens, counts, strict=True)]
        return base_rollout.RolloutOutput(
            text=[self._tokenizer.decode(answer.tolist()) for answer in answers],
            logits=None,
            tokens=answers,
            left_padded_prompt_tokens=padded,
            logprobs=[row[:count] for row, count in zip(chances, counts, strict=True)]
            if settings.return_logprobs
            else None,
            prompt_lengths=lengths,
        )

    def get_per_token_logps(
        self, prompt_tokens: Int[Array, "batch width"], completion_tokens: Int[Array, "batch new"]
    ) -> Float[Array, "batch new"]:
        """Returns the completions' log-probabilities at the rollouts' temperature, as Tunix scores its own models."""
        return _scored(
            self.target, prompt_tokens, completion_tokens, self.pad_id(), self._temperature or 1.0
        )

    def update_params(self, params: nnx.State, filter_types: object = None) -> None:
        if (
            filter_types is None
        ):  # Tunix passes no `filter_types` only when it offloads the weights.
            raise InputError(
                "this engine keeps its weights on the devices; turn offload_to_cpu off"
            )
        state = nnx.merge_state(nnx.state(self._actor), params)
        if jax.tree.leaves(nnx.filter_state(params, nnx.Not(nnx.LoRAParam))):
            self._base = self._base_of(state)
        self.target = self._adapted(state)

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """Returns None. If this returned the actor, Tunix would assume that the weights are shared, and never sync."""

    def _adapted(self, state: nnx.State) -> Transformer:
        """Returns our copy of the base model with the LoRA adapter from the actor's `state`, sharing its weights."""
        base = self._base
        adapters = {f"{path}.lora": lora for path, lora in self._adapter_of(state, base).items()}
        return Transformer(base.architecture, base.weights | adapters, base.source, base.placement)

    def _encode(self, prompt: str) -> list[int]:
        """Tokenises a prompt as Tunix's own sampler does."""
        first = self._tokenizer.bos_id()
        start = [first] if first else []
        return self._tokenizer.dedup_bos_ids(start + self._tokenizer.encode(prompt))


def _with_random_adapter(state: nnx.State) -> nnx.State:
    """Returns the actor's state with random LoRA factors, to test that we convert its adapter correctly.

    A fresh adapter adds 0 to every weight, so it would give the right logits even if we converted it wrongly.
    """
    generator = np.random.default_rng(0)
    factors = nnx.filter_state(state, nnx.LoRAParam)

    def random_like(factor: Array) -> Array:
        values = generator.normal(scale=_TRIAL_FACTOR_SCALE, size=factor.shape).astype(factor.dtype)
        return jax.device_put(values, factor.sharding) if factor.committed else jnp.asarray(values)

    return nnx.merge_state(state, jax.tree.map(random_like, factors))


def _require_alike(target: Model, actor: nnx.Module) -> None:
    """Raises unless our copy, `target`, gives the actor's logits.

    Otherwise the rollouts would be off-policy, unnoticed.
    """
    tokens = np.random.default_rng(0).integers(
        target.vocab_size, size=(1, min(128, target.context_length))
    )
    positions, mask = causal(*tokens.shape)
    graph, state = nnx.split(actor)
    theirs = jax.jit(lambda state: nnx.merge(graph, state)(tokens, positions, None, mask)[0])(state)  # type: ignore[operator]
    ours, theirs = (
        each - each.mean(-1, keepdims=True)
        for each in to_host((logits(target, tokens), theirs.astype(np.float32)))
    )
    is_rough = any(leaf.dtype.itemsize < 4 for leaf in jax.tree.leaves((target, state)))
    if (gap := np.abs(ours - theirs).mean()) > (0.2 if is_rough else 0.01):
        raise InputError(
            f"the actor's logits differ from those that config describes, by {gap:.2g} on average, so rollouts "
            "would be off-policy; compare their rotary settings: Tunix 0.1.8's Llama has rope_theta 1e6 and no scaling",
        )


@functools.partial(jax.jit, static_argnums=3)
def _scored(
    target: Model, prompts: Array, completions: Array, pad: int, temperature: float
) -> Array:
    """Returns each completion token's log-probability, given prompts that are padded on the left."""
    text = jnp.concatenate([prompts, completions], axis=1)
    mask = jnp.cumsum(text != pad, axis=1) > 0
    scores = logprobs(target, text, attention_mask=mask, sampling=Sampling(temperature=temperature))
    return scores[:, prompts.shape[1] :]
