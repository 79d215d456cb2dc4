"""Turns a drafter's `config.json`, from any supported library, into a *design*: a `Network` that has no weights yet."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, cast

from mcsd_jax.draft.sources.assistant import Assistant
from mcsd_jax.draft.sources.dflash import DFlash
from mcsd_jax.draft.sources.dflash2 import DFlash2
from mcsd_jax.draft.sources.eagle3 import Eagle3
from mcsd_jax.draft.sources.multi_token import MultiToken
from mcsd_jax.draft.sources.network import Network
from mcsd_jax.loading.drafter_keys import DFLASH2_KEYS, LAYER_KEYS, SYNONYMS, Config
from mcsd_jax.models.architecture import Architecture, Layer
from mcsd_jax.models.families import FAMILIES, describe
from mcsd_jax.models.layers.attention import Attention
from mcsd_jax.system.errors import InputError

# When we save a drafter, we put our own settings in its config under this key.
OURS = "mcsd"

MULTI_TOKEN = "mtp"
_IMPLEMENTED = ("eagle3", "dflash", "dflash2", "dspark", "assistant", MULTI_TOKEN)
_MUSE = "muse_glimmer_assistant"
# The first of these words that occurs in a config's class or type names decides the drafter's kind.
_KINDS = {
    "peagle": "P-EAGLE",
    "dflash2": "dflash2",
    "domino": "Domino",
    "xpress": "XPress",
    "gemma4assistant": "assistant",
    "gemma4unifiedassistant": "assistant",
    "eagle3": "eagle3",
    "dspark": "dspark",
    "dflash": "dflash",
    "museglimmerassistant": "dflash",
    "eagle": "EAGLE-1 or EAGLE-2",
    "medusa": "Medusa",
}
# Some variants of a drafter keep the class name of the kind that they extend, so only these config keys identify them.
_SETTINGS = {
    "selector_rank": "dflash2",
    "conv_kernel_size": "dflash2",
    "parallel_drafting": "P-EAGLE",
    "medusa_num_heads": "Medusa",
}
# The `speculators` library gives DFlash 2 these sizes if its config leaves them out.
_SPECULATORS_DFLASH2 = {
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}


def kind_of(config: Config) -> str | None:
    """Returns the kind of drafter that a config describes, implemented or not, or None for a language model."""
    if isinstance(config.get(OURS), Mapping) and config[OURS].get("kind") == MULTI_TOKEN:
        return MULTI_TOKEN
    settings = _flat(config)
    names = [config.get(key) for key in ("speculators_model_type", "architectures", "model_type")]
    spelling = f"{names}{settings.get('projector_type')}".lower().replace("_", "")
    kind = next((kind for name, kind in _KINDS.items() if name in spelling), None)
    if kind in (None, _KINDS["eagle"]):
        if "dflash_config" in config:
            kind = "dflash"
        elif "draft_vocab_size" in config:
            kind = "eagle3"
    variant = next((variant for name, variant in _SETTINGS.items() if settings.get(name)), None)
    # A variant normally counts only if the names showed a drafter. Medusa is the exception, since its config has an
    # ordinary language model's names, which leave `kind` as None.
    if variant and (kind or variant == "Medusa"):
        return variant
    return kind or config.get("speculators_model_type")


def with_overrides(
    config: Config, layers: Sequence[int] | None = None, **others: float | None
) -> dict[str, Any]:
    """Writes overrides into a copy of the config, so that a saved drafter keeps them. An argument that is None is
    ignored.

    Args:
        others: `rope_theta`, and for DFlash `first_row` and `embedding_scale`.
    """
    given = {"layers": layers if layers is None else list(layers), **others}
    given = {name: value for name, value in given.items() if value is not None}
    return {**config, OURS: {**config.get(OURS, {}), **given}} if given else dict(config)


def design_of(config: Config, *, depth: int, width: int, vocab_size: int) -> Network:
    """Returns the drafter without weights, for a target of this shape. Raises if the drafter is unsupported, or was
    made for another target.
    """
    kind = kind_of(config)
    settings = _flat(config)
    if kind is None:
        raise InputError(
            "it is a language model, and no EAGLE-3 or DFlash drafter; load it with load_model"
        )
    if kind not in _IMPLEMENTED:
        raise InputError(
            f"it is {kind}, which is not implemented; use an EAGLE-3, DFlash or DSpark drafter"
        )
    if kind in ("assistant", MULTI_TOKEN):
        if config.get(OURS, {}).get("layers") or "rope_theta" in config.get(OURS, {}):
            raise InputError(
                "it reads the target's last state, so layers and rope_theta do not apply; leave them out"
            )
        own = _assistant(config) if kind == "assistant" else _multi_token(config)
        _require_same(
            {
                "width": (own.target_width, width),
                "vocabulary": (own.architecture.vocab_size, vocab_size),
            },
            config,
        )
        return own
    try:
        architecture = _architecture(config, vocab_size)
        target_width = settings.get("target_hidden_size") or architecture.width
        made_for = {
            "width": (target_width, width),
            "layers": (settings.get("num_target_layers") or depth, depth),
        }
        made_for["vocabulary"] = (
            vocab_size if _is_padding(architecture, vocab_size) else architecture.vocab_size,
            vocab_size,
        )
        _require_same(made_for, config)
        if kind == "eagle3":
            design: Network = _eagle3(config, architecture, target_width, depth)
        else:
            design = _dflash(config, architecture, target_width)
        layers = tuple(config.get(OURS, {}).get("layers", design.layers))
    except (TypeError, AttributeError, IndexError) as error:
        raise InputError(f"its config has a value of the wrong type ({error})") from None
    if not layers:
        raise InputError(
            "its config does not say which of the target's layers it reads; give them with layers="
        )
    if not all(isinstance(layer, int) and 0 <= layer <= depth for layer in layers):
        raise InputError(
            f"it reads the inputs of layers {list(layers)}, and this target has {depth}; {_advice(config)}"
        )
    return dataclasses.replace(design, layers=layers)


def usual_layers(depth: int) -> tuple[int, int, int]:
    """Returns the three target layers whose inputs EAGLE-3's reference code reads: an early, a middle and a late
    one.
    """
    return min(2, depth), depth // 2, max(depth - 3, 0)


def _flat(config: Config) -> dict[str, Any]:
    """Merges the sections of a drafter's config into one mapping, without nulls, and with synonyms under their usual
    names.
    """
    sections = (config.get(name) for name in ("eagle_config", "dflash_config", "dspark_config"))
    parts = [
        part
        for part in (config.get("transformer_layer_config"), config, *sections)
        if isinstance(part, Mapping)
    ]
    given = {key: value for part in parts for key, value in part.items() if value is not None}
    return {usual: given[other] for other, usual in SYNONYMS.items() if other in given} | given


def _architecture(config: Config, vocab_size: int) -> Architecture:
    """Returns the architecture of an EAGLE-3 or DFlash drafter's own layers."""
    given = config.get("transformer_layer_config") or config
    layer = {name: value for name, value in given.items() if name in LAYER_KEYS}
    layer.setdefault("vocab_size", vocab_size)
    layer["model_type"] = _layer_family(config, given.get("model_type", "qwen3"))
    if layer.get("use_sliding_window") is False:
        layer["sliding_window"] = None
    if given.get("model_type") == _MUSE or "sliding_attention" in (layer.get("layer_types") or ()):
        layer.setdefault("use_sliding_window", True)
    if (
        layer["model_type"] == "llama"
        and layer.get("sliding_window")
        and not layer.get("layer_types")
    ):
        layer["layer_types"] = ["sliding_attention"] * layer.get("num_hidden_layers", 1)

    # The `speculators` and DeepSpec libraries copy the target's rotary settings into the drafter's config, but their
    # layers ignore `partial_rotary_factor` and rotate the whole of each head.
    is_copied = given is not config or str(given.get("model_type")).startswith("qwen3_")
    theta = config.get(OURS, {}).get("rope_theta")
    overrides = {}
    if is_copied:
        overrides["partial_rotary_factor"] = 1.0
    if theta is not None:
        overrides["rope_theta"] = theta
    layer |= overrides
    for name in filter(layer.get, ("rope_parameters", "rope_scaling")):
        # Multimodal rotary embeddings give a text token the same position on every axis, so they are the plain ones.
        rotary = {
            key: value for key, value in layer[name].items() if "mrope" not in (key[:5], value)
        }
        # This key may have been copied from a Ministral 3 target, but the drafter's Llama or Qwen3 layers never apply
        # it.
        rotary.pop("llama_4_scaling_beta", None)
        layer[name] = rotary | overrides or None
    width = layer.get("hidden_size")
    heads = layer.get("num_attention_heads")
    if width and heads and layer.get("head_dim") and width % heads:
        # `LlamaConfig` refuses a width that the heads do not divide, even when `head_dim` is given. So we show it a
        # width that they do divide, and then put the real one back.
        return dataclasses.replace(
            describe(layer | {"hidden_size": heads * layer["head_dim"]}), width=width
        )
    return describe(layer)


def _layer_family(config: Config, model_type: str) -> str:
    """Returns "llama" or "qwen3" for the drafter's layers. The config's class name takes precedence over `model_type`,
    which may have been copied from the target.
    """
    if kind_of(config) == "eagle3" and "Llama" in str(config.get("architectures")):
        return "llama"
    if model_type not in ("llama", _MUSE) and not model_type.startswith("qwen3"):
        raise InputError(
            f"its layers are of the type {model_type!r}; only llama and qwen3 are implemented"
        )
    return "llama" if (kind_of(config), model_type) == ("eagle3", "llama") else "qwen3"


def _is_padding(architecture: Architecture, vocab_size: int) -> bool:
    """Returns whether the drafter's and the target's vocabulary sizes are so close that only padding can explain the
    gap.
    """
    return abs(architecture.vocab_size - vocab_size) <= vocab_size // 256


def _require_same(made_for: Mapping[str, tuple[int, int]], config: Config) -> None:
    for name, (theirs, ours) in made_for.items():
        if theirs != ours:
            raise InputError(
                f"it is for a target with {name} {theirs}, and this one has {ours}; {_advice(config)}"
            )


def _advice(config: Config) -> str:
    verifier = (config.get("speculators_config") or {}).get("verifier") or {}
    name = (
        config.get(OURS, {}).get("target")
        or verifier.get("name_or_path")
        or config.get("target_model_name_or_path")
    )
    return f"use it with {name}" if name else "use the target that it was trained for"


def _eagle3(config: Config, architecture: Architecture, target_width: int, depth: int) -> Eagle3:
    settings = _flat(config)
    is_nested = "transformer_layer_config" in config
    if not is_nested and len(architecture.layers) > 1:
        raise InputError(
            "it has several layers that each read the embedding, which is not implemented"
        )
    if ids := settings.get("target_layer_ids"):
        layers = tuple(layer + 1 for layer in ids)
    elif ids := settings.get("eagle_aux_hidden_state_layer_ids"):
        # For us, hidden state i is the input of layer i. A config without `transformer_layer_config` means the output
        # of layer i, so we add 1. Such a list usually starts at 1, so we take one that starts at 2 to be in our
        # numbering already.
        counts_outputs = not is_nested and ids[0] != 2
        layers = tuple(layer + 1 if counts_outputs else layer for layer in ids)
    else:
        layers = usual_layers(depth)
        if "layers" not in config.get(OURS, {}):
            warnings.warn(
                f"the drafter does not say which layers it reads, so the usual {list(layers)} are a guess; "
                "if it is seldom accepted, name others with layers= or --draft-layers",
                stacklevel=5,
            )
    return Eagle3(
        architecture=architecture,
        target_width=target_width,
        layers=layers,
        outputs=settings.get("draft_vocab_size") or architecture.vocab_size,
        own_embedding=bool(settings.get("embed_requires_grad"))
        or target_width != architecture.width,
        norm_before_fc=bool(settings.get("norm_before_fc")),
        fc_norm=bool(settings.get("fc_norm")),
        norm_before_residual=bool(settings.get("norm_before_residual")),
        norm_output=bool(settings.get("norm_output")),
    )


def _dflash(config: Config, architecture: Architecture, target_width: int) -> DFlash:
    settings = _flat(config)
    is_nested = "transformer_layer_config" in config
    kind = kind_of(config)
    # A config with `transformer_layer_config` comes from `speculators`, which turns DSpark's optional parts, the Markov
    # head and the confidence head, on by default.
    defaults = is_nested and kind == "dspark"
    rank = settings.get("markov_rank", 256 if defaults else 0)
    bigram = settings.get("markov_head_type", "vanilla")
    if rank and bigram != "vanilla":
        raise InputError(
            f"it is DSpark with markov_head_type {bigram!r}, which is not implemented; only 'vanilla' is"
        )
    mask = settings.get("mask_token_id")
    if not isinstance(mask, int) or not 0 <= mask < architecture.vocab_size:
        raise InputError(
            f"its config needs a mask_token_id within the vocabulary, and has {mask!r}"
        )
    if target_width != architecture.width:
        raise InputError(
            "it is narrower or wider than its target, which is implemented only for EAGLE-3"
        )
    is_bidirectional = settings.get("sliding_window_non_causal", is_nested and kind == "dflash2")
    sliding_is_causal = config.get("model_type") != _MUSE and not is_bidirectional
    # If the config says whether attention is causal, that holds for every layer. Otherwise only sliding-window layers
    # can be causal.
    stated_causal = settings.get("causal_head") or settings.get("is_causal", settings.get("causal"))

    def is_causal(layer: Layer) -> bool:
        if stated_causal is not None:
            return bool(stated_causal)
        return bool(cast(Attention, layer.mixer).window and sliding_is_causal)

    estimates = settings.get(
        "enable_confidence_head", defaults or bool(settings.get("confidence_head_alpha"))
    )
    inputs = architecture.width + rank * settings.get("confidence_head_with_markov", defaults)
    outputs = settings.get("draft_vocab_size") or architecture.vocab_size
    # z-lab's drafters expect embeddings with the target's own scale applied. Other trainers read the unscaled table.
    scale = float(settings.get("input_embedding_scale", 1))
    follows_target = kind != "dspark" and "dflash_config" in config and scale == 1
    design = DFlash(
        architecture=architecture,
        target_width=target_width,
        own_embedding=bool(settings.get("embed_requires_grad")),
        layers=tuple(
            settings.get("aux_hidden_state_layer_ids")
            or (k + 1 for k in settings.get("target_layer_ids", ()))
        ),
        outputs=None if outputs == architecture.vocab_size else outputs,
        block_size=settings.get("block_size", 8 if is_nested else 16),
        mask_token=mask,
        first_row=_first_row(settings, default=int(is_nested or kind != "dspark")),
        causal=tuple(map(is_causal, architecture.layers)),
        embedding_scale=None if follows_target else scale,
        logit_scale=float(settings.get("output_multiplier", 1)),
        logit_softcap=settings.get("final_logit_softcapping") or None,
        bigram_rank=rank,
        confidence_inputs=inputs * estimates,
    )
    ours = config.get(OURS, {})
    design = dataclasses.replace(
        design, **{name: ours[name] for name in ours.keys() & {"first_row", "embedding_scale"}}
    )
    if design.first_row not in (0, 1) or not 1 <= design.most_depth <= 1024:
        raise InputError(
            f"its block_size of {design.block_size}, read from row {design.first_row}, is out of range"
        )
    if kind != "dflash2":
        return design
    return _dflash2(design, _SPECULATORS_DFLASH2 | settings if is_nested else settings)


def _first_row(settings: Config, default: int) -> int:
    """Returns which position of a DFlash block predicts the first draft token: 0 is the last accepted token, 1 the
    first mask.
    """
    if "sample_from_anchor" in settings:
        return int(not settings["sample_from_anchor"])
    return int(settings.get("dspark_bonus_anchor", default))


def _dflash2(design: DFlash, settings: Config) -> DFlash2:
    for name in DFLASH2_KEYS:
        if not isinstance(size := settings.get(name), int) or size < 1:
            raise InputError(
                f"it is DFlash 2, whose config needs a positive whole number as {name}, and has {size!r}"
            )
    if design.architecture.width % settings["conv_group_size"]:
        raise InputError(
            f"its conv_group_size does not divide its width of {design.architecture.width}"
        )
    if design.bigram_rank or design.confidence_inputs:
        raise InputError("it has parts of both DFlash 2 and DSpark, which is not implemented")
    return DFlash2(**vars(design), **{name: settings[name] for name in DFLASH2_KEYS})


def _multi_token(config: Config) -> MultiToken:
    """Returns a multi-token prediction head without its weights, given the `config` of the model whose checkpoint holds
    it.
    """
    theirs = describe(config)
    with_attention = [layer for layer in theirs.layers if layer.mixer.rotary is not None]
    if not FAMILIES[theirs.family].multi_token_head or not with_attention:
        raise InputError(f"no multi-token head is implemented for this {theirs.family} model")
    return MultiToken(
        architecture=dataclasses.replace(theirs, layers=(with_attention[-1],)),
        target_width=theirs.width,
    )


def _assistant(config: Config) -> Assistant:
    """Returns a Gemma 4 assistant without weights. Settings that its config leaves out get the defaults of
    `transformers`.
    """
    if not isinstance(text := config.get("text_config"), Mapping):
        raise InputError("its config has no text_config")
    text = {
        "model_type": "gemma4_text",
        **text,
        "tie_word_embeddings": config.get("tie_word_embeddings", True),
    }
    architecture = describe(text | {"num_kv_shared_layers": len(describe(text).layers)})
    clusters = config.get("num_centroids", 2048) if config.get("use_ordered_embeddings") else 0
    chosen = config.get("centroid_intermediate_top_k", 32)
    if clusters and (architecture.vocab_size % clusters or not 1 <= chosen <= clusters):
        raise InputError(
            f"it cannot choose {chosen} of {clusters} equal clusters of {architecture.vocab_size} tokens"
        )
    sizes = {
        "target_width": config.get("backbone_hidden_size", 1536),
        "outputs": architecture.vocab_size,
    }
    return Assistant(architecture=architecture, **sizes, clusters=clusters, chosen=chosen)
