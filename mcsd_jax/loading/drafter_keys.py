"""The keys that a drafter's config may have.

Any other key is refused. Verification keeps the output right whatever the drafter does, so a setting that we silently
ignored would show only as a low acceptance rate.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from mcsd_jax.system import lazy
from mcsd_jax.system.errors import InputError

Config = Mapping[str, Any]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These keys describe the drafter's own layers, and mean what they do in a Llama or Qwen3 config.
LAYER_KEYS = _names(
    """model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    head_dim hidden_act rms_norm_eps attention_bias mlp_bias max_position_embeddings rope_theta rope_scaling
    rope_parameters partial_rotary_factor layer_types sliding_window use_sliding_window max_window_layers"""
)
_TARGET_KEYS = _names(
    "target_hidden_size num_target_layers target_layer_ids draft_vocab_size embed_requires_grad"
)
_BLOCK_KEYS = _TARGET_KEYS | _names(
    """block_size mask_token_id aux_hidden_state_layer_ids sample_from_anchor is_causal causal causal_head
    sliding_window_non_causal input_embedding_scale output_multiplier final_logit_softcapping markov_rank
    markov_head_type enable_confidence_head confidence_head_alpha confidence_head_with_markov"""
)
DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
# For each kind of drafter, the config keys that we implement besides `LAYER_KEYS`.
_FOLLOWED = {
    "eagle3": _TARGET_KEYS | _names("norm_before_fc fc_norm norm_before_residual norm_output"),
    "dflash": _BLOCK_KEYS,
    "dflash2": _BLOCK_KEYS.union(DFLASH2_KEYS),
    # SpecForge and SGLang read `shift_label` only for Domino, another kind of drafter, so for DSpark we accept either
    # value.
    "dspark": _BLOCK_KEYS | _names("shift_label dspark_bonus_anchor"),
    "assistant": _names(
        """backbone_hidden_size use_ordered_embeddings num_centroids centroid_intermediate_top_k hidden_activation
        global_head_dim num_global_key_value_heads per_layer_config attention_k_eq_v num_kv_shared_layers
        hidden_size_per_layer_input vocab_size_per_layer_input use_double_wide_mlp enable_moe_block
        use_bidirectional_attention final_logit_softcapping"""
    ),
}
# This maps the aliases that vLLM and SGLang accept to the usual keys. If a config has both, the usual key wins.
SYNONYMS = {
    "truncated_vocab_size": "draft_vocab_size",
    "use_aux_norm": "fc_norm",
    "use_confidence_head": "enable_confidence_head",
    "dspark_block_size": "block_size",
    "dspark_markov_rank": "markov_rank",
    "dspark_markov_head_type": "markov_head_type",
    "dspark_noise_token_id": "mask_token_id",
    "dspark_target_layer_ids": "target_layer_ids",
}
# For each config key, the values that have no effect. If we do not implement the key for a kind of drafter, we accept
# only these values.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(
        (
            "is_neox_style",
            "rope_is_neox_style",
            "is_causal",
            "use_aux_hidden_state",
            "next_layer_regular",
        ),
        (True,),
    ),
    **dict.fromkeys(("use_input_layernorm_in_first_layer", "use_last_layernorm"), (True,)),
    **dict.fromkeys(
        ("use_swa", "attention_sink_bias", "add_swa_attention_sink_bias", "shift_label"), (False,)
    ),
    **dict.fromkeys(
        ("use_mtp_layernorm", "parallel_drafting", "add_cross_attention", "use_gemma_norm"),
        (False,),
    ),
    **dict.fromkeys(("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"), (False,)),
    **dict.fromkeys(("attention_value_scale", "logit_scale", "parallel_draft_step"), (1,)),
    "pure_draft_prefix_len": (0,),
    "pruned_heads": ({},),
    "attention_mode": ("gqa", "mha"),
    "projector_type": ("dspark",),
    "position_embedding_type": ("rope",),
    "mtp_use_dedicated_embeddings": (False,),
}
_HARMLESS = re.compile(
    r"""# Names, versions, and keys that are read for every kind.
    _.* | .*_version | .*name_or_path | .*_token_(id|index) | architectures | auto_map | (torch_)?dtype | mcsd
    | speculators_(config|model_type) | target_model_type | quantization(_config)? | compression_config | mask_token
    | eagle_aux_hidden_state_layer_ids
    # These are settings of training or of a server, and change no draft.
    | .*dropout | .*_pdrop | initializer_range | pretraining_tp | ttt_length | step_loss_decay | (num|max)_anchors
    | draft_num_hidden_layers | num_speculative_tokens | parallel_draft_heads_num_layers | router_aux_loss_coef
    | dspark_draft_topk
    # `transformers` writes these into any config.
    | use_cache | output_(attentions|hidden_states|router_logits) | return_dict | torchscript | use_bfloat16
    | tf_legacy_loss | is_(encoder_)?decoder | tie_encoder_decoder | chunk_size_feed_forward | id2label | label2id
    | problem_type | has_no_defaults_at_init | base_model_\w+_plan
    # These could matter only through tensors of their own, and every tensor's name and shape is checked.
    # Most are copied from the config of a target that has experts or recurrent layers.
    | has_(own_)?lm_head | has_embed_tokens | num_aux_(hidden_states|layers) | output_gate_type
    | tie_word_embeddings | (qkv_)?bias | attn_output_gate | full_attention_interval | linear_\w+
    | mamba_ssm_dtype | mtp_num_hidden_layers | mlp_only_layers | decoder_sparse_step | norm_topk_prob
    | num_(local_)?experts | num_experts_per_tok | top_k_experts | (moe|expert|shared_expert)_intermediate_size""",
    re.VERBOSE,
)
_SECTIONS = (
    "transformer_layer_config",
    "text_config",
    "eagle_config",
    "dflash_config",
    "dspark_config",
)


def check_keys(config: Config, kind: str) -> None:
    """Raises an `InputError` that names any config key which could change the drafts, and which we do not implement."""
    if kind in _FOLLOWED:
        unfollowed = _unfollowed(config, kind)
    # A multi-token head shares its target's config, in which only the keys that begin "mtp_" describe the head.
    else:
        unfollowed = ((name, value) for name, value in config.items() if name.startswith("mtp_"))
    of_generation = lazy.transformers().GenerationConfig().to_dict()
    for name, value in unfollowed:
        if (
            value is None
            or value in _NEUTRAL.get(SYNONYMS.get(name, name), ())
            or _HARMLESS.fullmatch(name)
            or name in of_generation
        ):
            continue
        if name in _NEUTRAL:
            raise InputError(f"its config sets {name} to {value!r}, which is not implemented")
        raise InputError(
            f"its config sets {name} to {value!r}, an unknown setting that could change its drafts; "
            "if you know that it does not, delete it from a copy of config.json"
        )


def _unfollowed(config: Config, kind: str) -> Iterator[tuple[str, object]]:
    """Yields each key and value, from any section of the config, that this kind of drafter does not read."""
    layer = (
        config.get("text_config" if kind == "assistant" else "transformer_layer_config") or config
    )
    for section in (
        config,
        *(config[name] for name in _SECTIONS if isinstance(config.get(name), Mapping)),
    ):
        for name, value in section.items():
            # We read the layers' settings from one section only. Another section may have such a key only with the same
            # value.
            describes_layer = name in LAYER_KEYS and (
                name == "model_type" or value == layer.get(name)
            )
            is_followed = SYNONYMS.get(name, name) in _FOLLOWED[kind]
            if not (describes_layer or is_followed or (name in _SECTIONS and section is config)):
                yield name, value
