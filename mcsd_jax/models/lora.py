"""Adding LoRA adapters to a model, and merging them into its weights."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from mcsd_jax.core.arrays import require_positive, standard_promotion, whole_number
from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.layers.lora import Lora
from mcsd_jax.models.layout import Weight, layout
from mcsd_jax.models.partition import factor_axes
from mcsd_jax.models.transformer import Transformer, require_transformer
from mcsd_jax.system.errors import InputError, InputTypeError


class Site(NamedTuple):
    """A matrix that can take an adapter.

    Attributes:
        path: our module that holds the matrix, such as `blocks.0.key_value`.
        piece: which of that module's fused matrices it is.
        weight: the layout of that module's weight.
    """

    path: str
    piece: int
    weight: Weight

    @property
    def name(self) -> str:
        """The module's name in `transformers`, such as `model.layers.0.self_attn.v_proj`."""
        return self.weight.pieces[self.piece].name.removesuffix(".weight")

    @property
    def shape(self) -> tuple[int, ...]:
        """The matrix's shape: `[out, in]`, or `[experts, out, in]` in a mixture of experts."""
        return self.weight.shape[1:] if len(self.weight.pieces) > 1 else self.weight.shape


class Factors(NamedTuple):
    """LoRA's two low-rank factors for one adapted matrix."""

    a: Float[Array, "*experts rank in"]
    b: Float[Array, "*experts out rank"]


@standard_promotion()
def add_lora(
    model: Transformer,
    *,
    rank: int = 8,
    alpha: float = 16,
    key: Key[Array, ""],
    modules: str | Sequence[str] | None = None,
) -> Transformer:
    """Returns the model with a new LoRA adapter, whose factors are float32 `nnx.LoRAParam`s.

    The result gives the same logits as `model` until it is trained. It shares the arrays of `model`, which may be
    quantised or sharded, so `model` can serve as the reference policy at no cost in memory.

    Args:
        rank, alpha: each adapted matrix gains `alpha / rank * b @ a`, where `a` has `rank` rows.
        key: draws each `a`. Each `b` starts at 0.
        modules: how the adapted matrices' names end in `transformers`, such as `["q_proj", "layers.0.mlp.up_proj"]`.
            The default is every matrix of the layers, except routers and latent attention's `kv_b_proj`.
    """
    require_transformer(model, "model")
    if model.adapters:
        raise InputError(
            "the model has an adapter already; give its base, or merge that adapter with merge_lora"
        )
    rank = whole_number(rank, "rank", least=1)
    require_positive(alpha, "alpha")
    if not isinstance(key, jax.Array):
        raise InputTypeError(f"key must be a JAX key, such as jax.random.key(0); got {key!r}")
    sites = adaptable(model.architecture)
    if modules is not None:
        sites = _named(sites, [modules] if isinstance(modules, str) else modules)
    factors = {
        site: _first_factors(site, rank, jax.random.fold_in(key, number))
        for number, site in enumerate(sites)
    }
    return with_factors(model, factors, float(alpha))


@standard_promotion()
def merge_lora(model: Transformer) -> Transformer:
    """Returns a model without an adapter, whose weights include the update. The sums are rounded to their dtype."""
    require_transformer(model, "model")
    weights = model.base_weights
    needed = layout(model.architecture)
    for module, lora in model.adapters.items():
        path = f"{module}.weight"
        base = weights[path]
        if not isinstance(base, jax.Array):
            raise InputError(
                "an adapter cannot be merged into quantised weights; keep it apart, with save_adapter"
            )
        update = lora.as_matrices(len(needed[path].pieces)).reshape(base.shape)
        weights[path] = model.placement.put(
            (base + update).astype(base.dtype), *needed[path].axes_on(model.placement)
        )
    return Transformer(model.architecture, weights, model.source, model.placement)


def adaptable(architecture: Architecture) -> list[Site]:
    """Lists the layers' matrices that can take a LoRA adapter. Routers are left out, as in PEFT's `all-linear`."""
    sites = []
    for path, weight in layout(architecture).items():
        module, _, parameter = path.rpartition(".")
        is_matrix = parameter == "weight" and len(weight.shape) > 1
        if is_matrix and module.startswith("blocks.") and not module.endswith(".router"):
            sites += [Site(module, piece, weight) for piece in range(len(weight.pieces))]
    return sites


def with_factors(
    model: Transformer, factors: Mapping[Site, Factors], alpha: float | None
) -> Transformer:
    """Returns the model with these LoRA factors in place of any adapter. Each is sharded like the matrix that it
    adapts.

    If `alpha` is None, each matrix uses its own rank as alpha, which leaves the product of the factors unscaled.
    """
    by_module: dict[str, list[Site]] = {}
    for site in factors:
        by_module.setdefault(site.path, []).append(site)
    placement = model.placement
    weights = model.base_weights
    for path, sites in by_module.items():
        if len({factors[site].a.shape for site in sites}) > 1:
            raise InputError(
                f"{sites[0].name} and {sites[1].name} are held as one matrix, and need the same rank"
            )
        a_axes, b_axes = factor_axes(sites[0].weight, placement)
        a = placement.put(jnp.stack([factors[site].a for site in sites]), *a_axes)
        b = placement.put(jnp.stack([factors[site].b for site in sites]), *b_axes)
        pieces = tuple(site.piece for site in sites)
        weights[f"{path}.lora"] = Lora(a, b, b.shape[-1] if alpha is None else alpha, pieces)
    return Transformer(model.architecture, weights, model.source, placement)


def _named(sites: Sequence[Site], modules: Sequence[str]) -> list[Site]:
    if (
        not isinstance(modules, Sequence | set)
        or not modules
        or not all(isinstance(name, str) for name in modules)
    ):
        raise InputTypeError(
            f"modules must be a list of one or more names, such as ['q_proj']; got {modules!r}"
        )
    endings = tuple(f".{name}" for name in modules)
    for ending in endings:
        if not any(f".{site.name}".endswith(ending) for site in sites):
            choices = ", ".join(dict.fromkeys(site.name.rpartition(".")[2] for site in sites))
            raise InputError(
                f"modules names {ending[1:]!r}, which can take no adapter; this model has {choices}"
            )
    return [site for site in sites if f".{site.name}".endswith(endings)]


def _first_factors(site: Site, rank: int, key: Key[Array, ""]) -> Factors:
    """Initialises an adapter's factors from the same distribution as PEFT does, so that learning rates carry over."""
    *experts, outputs, inputs = site.shape
    bound = 1 / math.sqrt(inputs)
    a = jax.random.uniform(key, (*experts, rank, inputs), jnp.float32, -bound, bound)
    return Factors(a, jnp.zeros((*experts, outputs, rank), jnp.float32))
