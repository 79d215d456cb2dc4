"""The tiny checkpoints of each family, and what `transformers` computed for them."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.decode.score import score_tree
from mcsd_jax.models.prefill import prefill
from tests import tiny
from tests.fixtures.make_fixtures import CONFIGS, FOLDER, TOKENS
from tests.marks import thoroughly

SHAPES = json.loads((FOLDER / "tensor_shapes.json").read_text())
with np.load(FOLDER / "transformers_outputs.npz") as stored:
    OUTPUTS = dict(stored)
# Between them, these have recurrent, sliding and shared layers, and experts.
EVERY_KIND = [
    "qwen3.5-moe",
    "gemma4",
]
FURTHER = ["qwen3.5", "gemma4-moe", "qwen3-moe", "mixtral", "smollm3"]
FURTHER += [
    "qwen3-next",
    "gpt-oss",
    "deepseek-v3",
    "glm4-moe",
    "phi3",
    "olmo2",
    "olmo3",
    "gpt-neox",
    "ministral3",
]


def each(*marks):
    """Those with every kind of layer get these marks, and the rest are left to `make thorough`."""
    usual = [pytest.param(name, marks=marks) for name in EVERY_KIND]
    return pytest.mark.parametrize("name", usual + thoroughly(*FURTHER))


def tensors(name):
    return {key: tiny.tensor(key, shape) for key, shape in SHAPES[name].items()}


def config(name, vocab=24, context=64):
    sizes = {
        "vocab_size": vocab,
        "vocab_size_per_layer_input": vocab,
        "max_position_embeddings": context,
    }
    return {key: sizes.get(key, value) for key, value in CONFIGS[name].items()} | {
        "eos_token_id": None
    }


def model(name, noise=0.0, placing=None, **sizes):
    settings = config(name, **sizes)
    return mcsd.from_params(settings, tiny.params(settings, noise), **(placing or {}))


def tree_error(name, **placing):
    """How far a tree's logits are from each path's alone. It has more nodes than the windows have positions."""
    model, tree = (
        mcsd.from_params(CONFIGS[name], tensors(name), **placing),
        mcsd.Tree.parse("2x2x1x1x1"),
    )
    prefix, tokens, paths = (
        TOKENS[0, :6],
        np.random.default_rng(0).integers(24, size=len(tree.parents)),
        [[0]],
    )
    for node, parent in enumerate(tree.parents[1:], 1):
        paths.append([*paths[parent], node])
    ancestors = np.array([np.isin(range(len(paths)), path) for path in paths])
    nodes = tokens, np.array(tree.parents), np.full(len(paths), mcsd.Kind.FIXED), ancestors
    proposal = mcsd.Proposal(*(np.stack([array] * 2) for array in nodes), None)

    @jax.jit
    def score(model, proposal):
        cache, _ = prefill(model, jnp.stack([prefix] * 2), jnp.array([6, 6]), 16)
        return score_tree(model, cache, proposal).logits

    alone = np.asarray(
        mcsd.logits(model, [np.resize([*prefix, *tokens[path]], 12) for path in paths])
    )
    return np.abs(
        score(model, proposal) - np.array([alone[n, 5 + len(path)] for n, path in enumerate(paths)])
    ).max()


def assert_rounds_follow_the_text(target, draft, reference, **options):
    """Rows that start at once, before a ring's end and past it. Each token is checked by a pass with no cache."""
    (tokens, lengths), new = tiny.prompts([1, 110, 300, 70], vocab=6), 48
    # 0 is these configs' padding.
    tokens, sampling = (
        tokens + 1,
        mcsd.Sampling(temperature=[0, 0, 1, 1]),
    )
    result = mcsd.generate(
        target,
        draft,
        tokens,
        lengths=lengths,
        max_new_tokens=new,
        key=jax.random.key(0),
        sampling=sampling,
        **options,
    )
    logits = np.asarray(mcsd.logits(reference, np.maximum(result.sequences, 0)))
    logits = np.stack(
        [row[length - 1 :][:new] for row, length in zip(logits, lengths, strict=True)]
    )
    expected = np.take_along_axis(
        np.asarray(jax.nn.log_softmax(logits)), np.asarray(result.tokens)[..., None], -1
    )
    np.testing.assert_array_equal(result.tokens[:2], logits[:2].argmax(-1))
    np.testing.assert_allclose(result.logprobs, expected[..., 0], atol=2e-4)
    assert (
        result.stats.rounds.min() >= 8
        and 10 < result.stats.accepted.sum() < result.stats.levels.sum()
    )
    return result
