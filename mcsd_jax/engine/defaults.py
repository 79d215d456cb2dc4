"""A checkpoint's default generation settings. Whatever `transformers` would apply, we either apply or refuse."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mcsd_jax.core.sampling import Sampling
from mcsd_jax.models.source import Source
from mcsd_jax.system import lazy
from mcsd_jax.system.errors import InputError

_NUMBERS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "min_new_tokens")
_APPLIED = {
    *_NUMBERS,
    "do_sample",
    "eos_token_id",
    "stop_strings",
    "suppress_tokens",
    "bad_words_ids",
    "sequence_bias",
}
# We do not implement these settings. At these values they do nothing in `transformers` either.
_NEUTRAL = {
    "min_length": 0,
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "typical_p": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "guidance_scale": 1,
}
# These `generation_config.json` keys are safe to ignore. They change only how the same tokens are computed or returned,
# or matter only beside another setting that we check. The max lengths are ignored too: the caller chooses an answer's
# length, and its `finish_reason` says when it was cut.
_HARMLESS = re.compile(
    r"_.*|.*(cache|assistant|compile|lookup|lookbehind|batching|speculation).*|output_.*|return_dict.*"
    r"|(pad|bos|decoder_start)_token_id|transformers_version|length_penalty|early_stopping|diversity_penalty"
    r"|renormalize_logits|remove_invalid_values|low_memory|prefill_chunk_size|max_matching_ngram_size|use_mtp"
    r"|max_new_tokens|max_length"
)


@dataclasses.dataclass(frozen=True)
class Defaults:
    """A checkpoint's default generation settings, from `generation_config.json` or else from `config.json`.

    Attributes:
        unapplied: the settings that would change the output in `transformers`, and are not implemented here.
    """

    sampling: Sampling
    stop: str | Sequence[str] | None
    unapplied: Mapping[str, Any]

    @classmethod
    def of(cls, source: Source) -> "Defaults":
        given = source.generation_config or source.config
        settings = {name: value for name, value in given.items() if value is not None}
        try:
            bias, phrases = _bias(settings, source.eos_ids)
        except (TypeError, ValueError):
            raise InputError(
                f"{source.name}: its suppress_tokens, bad_words_ids or sequence_bias is malformed"
            ) from None
        numbers = {name: settings[name] for name in _NUMBERS if name in settings}
        if not settings.get("do_sample"):
            numbers["temperature"] = 0.0
        numbers["min_new_tokens"] = numbers.get("min_new_tokens") or None
        sampling = Sampling(**numbers, logit_bias=bias or None)
        return cls(sampling, settings.get("stop_strings"), phrases | _unapplied(settings))


def _bias(
    settings: Mapping[str, Any], ends: tuple[int, ...]
) -> tuple[dict[int, float], dict[str, Any]]:
    """Converts a checkpoint's `sequence_bias`, `bad_words_ids` and `suppress_tokens` to one logit bias.

    Also returns their entries of several tokens, which a logit bias cannot express.
    """
    entries = {
        "sequence_bias": settings.get("sequence_bias", ()),
        "bad_words_ids": [
            (ids, -math.inf) for ids in settings.get("bad_words_ids", ()) if ids not in _alone(ends)
        ],
        "suppress_tokens": [
            (ids, -math.inf) for ids in _alone(settings.get("suppress_tokens", ()))
        ],
    }
    bias = {
        int(ids[0]): float(value)
        for each in entries.values()
        for ids, value in each
        if len(ids) == 1
    }
    phrases = {name: [ids for ids, _ in each if len(ids) > 1] for name, each in entries.items()}
    return bias, {name: each for name, each in phrases.items() if each}


def _alone(tokens: Sequence[int]) -> list[list[int]]:
    return [[token] for token in tokens]


def _unapplied(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that `transformers` knows and would act on, and that we do not implement."""
    if not settings:  # This is a user's own model, which should not have to import transformers.
        return {}
    neutral = lazy.transformers().GenerationConfig().to_dict() | _NEUTRAL
    unapplied = {}
    for name, value in settings.items():
        if name not in neutral or name in _APPLIED or _HARMLESS.fullmatch(name):
            continue
        if value is not False and value not in (neutral[name], []):
            unapplied[name] = value
    return unapplied
