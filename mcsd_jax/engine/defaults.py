"""The settings that a checkpoint asks for. Each that `transformers` would apply is applied, or refused."""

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
# These change only how the same tokens are computed or returned, or matter only beside a setting that is named.
# An answer's length is the caller's to choose, and its `finish_reason` says when it was cut.
_HARMLESS = re.compile(
    r"_.*|.*(cache|assistant|compile|lookup|lookbehind|batching|speculation).*|output_.*|return_dict.*"
    r"|(pad|bos|decoder_start)_token_id|transformers_version|length_penalty|early_stopping|diversity_penalty"
    r"|renormalize_logits|remove_invalid_values|low_memory|prefill_chunk_size|max_matching_ngram_size|use_mtp"
    r"|max_new_tokens|max_length"
)


@dataclasses.dataclass(frozen=True)
class Defaults:
    """What `generation_config.json` says, or in an older checkpoint `config.json`.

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
        numbers |= {} if settings.get("do_sample") else {"temperature": 0.0}
        numbers["min_new_tokens"] = numbers.get("min_new_tokens") or None
        sampling = Sampling(**numbers, logit_bias=bias or None)
        return cls(sampling, settings.get("stop_strings"), phrases | _unapplied(settings))


def _bias(
    settings: Mapping[str, Any], ends: tuple[int, ...]
) -> tuple[dict[int, float], dict[str, Any]]:
    """Returns the bias of single tokens, and the entries for runs of several tokens, which a bias cannot express."""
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
    if not settings:  # This is a user's own model, which should not have to import transformers.
        return {}
    config = lazy.transformers().GenerationConfig
    neutral = vars(config()) | config._get_default_generation_params() | {"guidance_scale": 1}
    known = [
        name
        for name in settings
        if name in neutral.keys() - _APPLIED and not _HARMLESS.fullmatch(name)
    ]
    return {
        name: value
        for name in known
        if (value := settings[name]) is not False and value not in (neutral[name], [])
    }
