"""Checks, with a small random model, that decoding is exact on the current device."""

import concurrent.futures
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mcsd_jax.core.sampling import Sampling
from mcsd_jax.decode.generate import generate
from mcsd_jax.kernels.cached_jit import CachedJit
from mcsd_jax.kernels.rounding import BITS
from mcsd_jax.models.families import describe
from mcsd_jax.models.layout import layout
from mcsd_jax.models.params import from_params
from mcsd_jax.models.scoring import logits
from mcsd_jax.models.shrink import quantize
from mcsd_jax.models.transformer import Transformer

_VOCAB = 8
_ROWS = 4096
_TREE = "dynamic:size=8,depth=3,beam=2"
_CONFIG = {"model_type": "llama", "vocab_size": _VOCAB, "num_hidden_layers": 1, "hidden_size": 64}
_CONFIG |= {
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "eos_token_id": None,
}
_PROMPT = [3, 1, 4]
_TEXTS = 256
_TEXT_LENGTH = 48


def small_model(noise: float = 0.0, dtype: str = "float32") -> Transformer:
    """Returns the tiny random model that the exactness checks use as their target.

    With `noise`, its weights are perturbed, which gives a draft model that often agrees with that target.
    """
    own = np.random.default_rng(0)
    added = np.random.default_rng(1)
    shapes = {
        piece.name: piece.stored_shape
        for each in layout(describe(_CONFIG)).values()
        for piece in each.pieces
    }
    params = {}
    for name, shape in shapes.items():
        # The only weights with one axis are the scales of norms.
        mean = 1 if len(shape) == 1 else 0
        params[name] = mean + 0.1 * (
            own.standard_normal(shape) + noise * added.standard_normal(shape)
        )
    return from_params(_CONFIG, params, dtype=dtype)


def run_checks() -> list[dict[str, Any]]:
    """Runs every check. Each entry has the check's name, whether it passed, and a sentence on what it found."""
    target = quantize(small_model(), bits=4)
    draft = small_model(noise=0.5)
    checks: dict[str, Callable[[], tuple[bool, str]]] = {
        f"{bits}-bit products equal those of their floats": functools.partial(_products, bits)
        for bits in BITS
    }
    checks["greedy tokens are the target's own"] = functools.partial(_greedy, target, draft)
    checks["sampled tokens follow the target's distribution"] = functools.partial(
        _sampled, target, draft
    )
    checks["under coupled, a key gives the text of plain decoding"] = _coupled
    # The checks spend their time compiling, which XLA can do for several programs at once.
    with concurrent.futures.ThreadPoolExecutor(len(checks)) as pool:
        results = list(pool.map(operator.call, checks.values()))
    return [
        {"check": name, "passed": passed, "found": found}
        for name, (passed, found) in zip(checks, results, strict=True)
    ]


def check_program_cache() -> dict[str, Any]:
    """Checks whether a new process could load a compiled program from our cache, and whether the loaded program gives
    the same result.
    """
    traces = []

    def scores(model: Transformer, tokens: jax.Array) -> jax.Array:
        traces.append(True)
        return logits(model, tokens)

    arguments = small_model(), np.array([_PROMPT], np.int32)
    first = CachedJit(scores)(*arguments)
    traces.clear()
    # Each `CachedJit` starts with no program in memory, as in a new process.
    second = CachedJit(scores)(*arguments)
    if traces:
        return {
            "reloads": False,
            "found": "the cache folder is off or not ours, or the device cannot save programs",
        }
    is_same = np.array_equal(first, second)
    return {
        "reloads": is_same,
        "found": "with the same result" if is_same else "it loads, but its result differs",
    }


def _products(bits: int) -> tuple[bool, str]:
    """Checks that a model with quantised weights gives the logits of the same model dequantised.

    It tries one token and many, since a GPU computes those matmuls in different ways.
    """
    model = quantize(small_model(), bits=bits)
    held = jax.device_get(model.weights)
    floats = {
        path: each if isinstance(each, np.ndarray) else each.dequantized()
        for path, each in held.items()
    }
    tokens = np.resize(_PROMPT, (1, 12))
    expected = np.asarray(
        logits(Transformer(model.architecture, floats, model.source, model.placement), tokens)
    )
    error = max(
        np.abs(logits(model, tokens[:, :count]) - expected[:, :count]).max() for count in (1, 12)
    )
    return bool(error < 1e-3), f"logits differ by {error:.1e}"


def _greedy(target: Transformer, draft: Transformer) -> tuple[bool, str]:
    """Checks that each token of a greedy speculative answer has the target's highest logit."""
    prompts = np.arange(2 * _VOCAB).reshape(-1, 2) // 2
    greedy = Sampling(temperature=0)
    result = generate(
        target, draft, prompts, max_new_tokens=24, tree=_TREE, verifier="traversal", sampling=greedy
    )
    scores = np.asarray(logits(target, result.sequences))[:, 1:-1]
    # A token whose logit is within rounding error of the highest counts as correct.
    shortfall = (
        scores.max(-1)
        - np.take_along_axis(scores, np.asarray(result.tokens)[..., None], -1)[..., 0]
    )
    wrong = int((~(shortfall < 1e-3)).sum())
    return wrong == 0, f"{wrong} of {shortfall.size} differ"


def _coupled() -> tuple[bool, str]:
    """Checks that speculative decoding under the `coupled` rule samples the same texts as plain decoding does with the
    same key.

    In float32 at most one text may differ, through rounding. The count in bfloat16 is only reported.
    """
    settings: dict[str, Any] = {
        "max_new_tokens": _TEXT_LENGTH,
        "verifier": "coupled",
        "key": jax.random.key(0),
    }
    prompts = np.tile(_PROMPT, (_TEXTS, 1))
    differing = {}
    for dtype in ("float32", "bfloat16"):
        drafts = None, small_model(0.5, dtype)
        plain, tree = (
            generate(small_model(0, dtype), each, prompts, tree=_TREE, **settings).tokens
            for each in drafts
        )
        differing[dtype] = int((plain != tree).any(1).sum())
    counts = " and ".join(f"{count} in {dtype}" for dtype, count in differing.items())
    found = f"of {_TEXTS} texts of {_TEXT_LENGTH} tokens, these part: {counts}"
    return differing["float32"] <= 1, found


def _sampled(target: Transformer, draft: Transformer) -> tuple[bool, str]:
    """Checks that the first two sampled tokens follow the target's distribution, by Pearson's chi-squared test.

    The statistic is turned into a z-score by the Wilson-Hilferty approximation.
    """
    settings: dict[str, Any] = {
        "max_new_tokens": 2,
        "tree": _TREE,
        "verifier": "traversal",
        "key": jax.random.key(0),
    }
    tokens = np.asarray(generate(target, draft, np.tile(_PROMPT, (_ROWS, 1)), **settings).tokens)
    p = np.asarray(
        jax.nn.softmax(logits(target, [[*_PROMPT, first] for first in range(_VOCAB)])), np.float64
    )
    expected = _ROWS * (p[0, -2, :, None] * p[:, -1]).ravel()
    counts = np.bincount(tokens[:, 0] * _VOCAB + tokens[:, 1], minlength=_VOCAB**2)
    freedom = _VOCAB**2 - 1
    statistic = (np.square(counts - expected) / expected).sum() / freedom
    variance = 2 / (9 * freedom)
    deviate = (statistic ** (1 / 3) - 1 + variance) / variance**0.5
    return bool(deviate < 4), f"{_ROWS} samples lie {deviate:.1f} standard deviations from it"
