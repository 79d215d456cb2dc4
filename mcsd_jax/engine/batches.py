"""Packing prompts into a few array shapes, so that a few compilations serve them all."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Int, Key

from mcsd_jax.kernels.kept import Kept

# Unused width and unused length cost memory but little time, so the buckets can be coarse.
_LEAST_WIDTH, _LEAST_LENGTH = 256, 128


def bucket(size: int, least: int = 1) -> int:
    """The next power of two."""
    return max(least, 1 << (size - 1).bit_length())


def length_bucket(max_new_tokens: int, context_length: int) -> int:
    return min(bucket(max_new_tokens, _LEAST_LENGTH), context_length)


def width_bucket(longest_prompt: int, context_length: int) -> int:
    return min(bucket(longest_prompt, _LEAST_WIDTH), context_length)


def cache_slots(prompts: Sequence[Sequence[int]], new_tokens: int, context_length: int) -> int:
    """What a row's cache holds, in the batch with the longest prompt."""
    return min(width_bucket(max(map(len, prompts), default=1), context_length) + new_tokens, context_length)


def pad_prompts(
    prompts: Sequence[Sequence[int]], rows: int, context_length: int, longest: int = 1
) -> tuple[Int[np.ndarray, "rows width"], Int[np.ndarray, "rows"]]:
    """Tokens and lengths. Rows beyond the prompts hold one token, and a prompt of `longest` would fit."""
    lengths = np.array([*map(len, prompts), *[1] * (rows - len(prompts))], np.int32)
    tokens = np.zeros((rows, width_bucket(max(int(lengths.max()), longest), context_length)), np.int32)
    for row, prompt in zip(tokens, prompts, strict=False):
        row[: len(prompt)] = prompt
    return tokens, lengths


def prompt_keys(seeds: Sequence[int], numbers: Sequence[int]) -> Key[Array, "rows"]:
    """A prompt's key comes from its seed and its number in the whole input, whatever batch it falls in."""
    return _fold(np.array([divmod(seed % 2**64, 2**32) for seed in seeds], np.uint32), np.array(numbers, np.uint32))


@Kept
def _fold(words: Array, numbers: Array) -> Key[Array, "rows"]:
    return jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(words, impl="threefry2x32"), numbers)
