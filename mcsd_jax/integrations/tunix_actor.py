"""Reading Tunix's models, and the adapters that Qwix adds to them."""

import functools
import importlib
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from flax import nnx

from mcsd_jax.models.lora import Factors, Site, adaptable, with_factors
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.system.errors import InputError

Export = Callable[[nnx.Module, object], dict[str, jax.Array]]

# This maps each model family of Tunix to the submodule that holds its `export_to_hf_state_dict`.
_EXPORTERS = {
    "gemma3": "params_safetensors",
    "llama3": "params",
    "qwen2": "params",
    "qwen3": "params",
}
# This maps each of Gemma's attention modules in Tunix to the `transformers` names of the matrices in it. Other modules
# already have `transformers`' names.
_MATRICES = {
    "q_einsum": ("q_proj",),
    "kv_einsum": ("k_proj", "v_proj"),
    "qkv_einsum": ("q_proj", "k_proj", "v_proj"),
    "attn_vec_einsum": ("o_proj",),
}
_FACTOR = re.compile(
    r"layers/(?P<layer>\d+)/(?P<part>attn|mlp)/(?P<module>\w+)/(w|kernel)_lora_[ab]"
)


def family_of(actor: nnx.Module) -> str:
    """Returns the actor's model family, such as "qwen3". Base classes are searched, since Qwix's LoRA subclasses it."""
    for kind in type(actor).__mro__:
        family = kind.__module__.removeprefix("tunix.models.").removesuffix(".model")
        if family in _EXPORTERS:
            return family
    raise InputError(f"the actor must be one of Tunix's {', '.join(_EXPORTERS)}; got {type(actor)}")


def base_params(actor: nnx.Module) -> dict[str, jax.Array]:
    """Returns the actor's weights, without any adapter, under `transformers`' names."""
    family = family_of(actor)
    exporter = importlib.import_module(f"tunix.models.{family}.{_EXPORTERS[family]}")
    base: Any = nnx.clone(actor)
    nnx.pop(base, nnx.LoRAParam)
    for _, module in list(nnx.iter_modules(base)):
        for name, weight in list(vars(module).items()):
            # Under QLoRA the base's weights are quantised, and the exporter needs floats.
            if isinstance(getattr(weight, "array", None), qwix.QArray):
                setattr(module, name, nnx.Param(qwix.dequantize(nnx.pure(weight.array))))
    export: Export = exporter.export_to_hf_state_dict
    # Gemma 3's exporter must be told if the model is text-only or multimodal, which one loaded from Tunix's Orbax
    # checkpoints does not record.
    if family == "gemma3":
        variants = exporter.HfVariant
        variant = (
            variants.CAUSAL_LM
            if base.config.vision_config is None
            else variants.CONDITIONAL_GENERATION
        )
        export = functools.partial(exporter.export_to_hf_state_dict, hf_variant=variant)
    return export(base, base.config)


def with_adapter_of(actor: nnx.Module, base: Transformer) -> Transformer:
    """Returns `base` with the actor's adapter, if it has one.

    The adapter is not merged, since rounding the sums to 16 bits would lose most of a small update.
    """
    state = nnx.to_flat_state(nnx.state(actor, nnx.LoRAParam))
    arrays = {
        "/".join(map(str, path)): variable.get_value().astype(jnp.float32)
        for path, variable in state
    }
    sites = {site.name: site for site in adaptable(base.architecture)}
    factors: dict[Site, Factors] = {}
    for path, a in arrays.items():
        if (found := _FACTOR.fullmatch(path)) is None:
            raise InputError(
                f"the actor has the adapter {path}; this engine takes only those of attention and MLPs"
            )
        if path.endswith("_b"):
            continue
        rule = _rule_for(actor, path.rpartition("/")[0])
        names = _MATRICES.get(found["module"], (found["module"],))
        b = arrays[path.removesuffix("a") + "b"].reshape(rule.rank, len(names), -1) * (
            rule.alpha / rule.rank
        )
        part = "self_attn" if found["part"] == "attn" else "mlp"
        for index, name in enumerate(names):
            if (site := sites.get(f"model.layers.{found['layer']}.{part}.{name}")) is None:
                raise InputError(
                    f"the actor has the adapter {path}, for a matrix that config does not describe"
                )
            factors[site] = Factors(a.reshape(-1, rule.rank).T, b[:, index].T)
    # No `alpha` is passed: each Qwix rule may have its own alpha / rank, so that was multiplied into `b` above.
    return with_factors(base, factors, alpha=None) if factors else base


def _rule_for(actor: nnx.Module, module_path: str) -> qwix.LoraRule:
    """Returns the Qwix `LoraRule` that added a module's adapter. Only the rule records the adapter's alpha."""
    rules = getattr(getattr(type(actor), "_qwix_provider", None), "_rules", ())
    for rule in rules:
        if isinstance(rule, qwix.LoraRule) and re.fullmatch(rule.module_path, module_path):
            return rule
    raise InputError(
        f"the adapter of {module_path} has no Qwix rule; add it with apply_lora_to_model of Qwix 0.1.10"
    )
