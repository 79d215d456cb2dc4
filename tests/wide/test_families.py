"""Every family at a published width, compiled as users compile it. The compiler fuses otherwise at these sizes."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.decode.score import score_tree
from mcsd_jax.models.families import FAMILIES
from mcsd_jax.models.prefill import prefill
from mcsd_jax.models.protocol import causal
from tests import published_widths
from tests.marks import thoroughly
from tests.published_widths import CONFIGS, RECORDED, RECORDED_LOGITS, TOKENS, VOCAB

pytestmark = pytest.mark.wide

# With gpt-oss, these have every kind of layer and of norm.
OTHER_KINDS = ["Qwen3.5-35B-A3B", "gemma-4-26B-A4B", "Moonlight-16B-A3B", "pythia-1b"]
TREE = mcsd.Tree.parse("2x2x1")
PREFIX_LENGTHS = np.array([40, 7, 33])


def loaded(name, **options):
    return mcsd.from_params(CONFIGS[name], published_widths.params(name), **options)


def paths():
    found = [[0]]
    for node, parent in enumerate(TREE.parents[1:], 1):
        found.append([*found[parent], node])
    return found


def node_tokens():
    return np.random.default_rng(0).integers(3, VOCAB, size=(len(PREFIX_LENGTHS), TREE.size))


@jax.jit
def tree_logits(model, tokens):
    ancestors = np.array([np.isin(range(TREE.size), path) for path in paths()])
    shared = np.array(TREE.parents), np.full(TREE.size, mcsd.Kind.FIXED), ancestors
    proposal = mcsd.Proposal(tokens, *(jnp.stack([array] * len(tokens)) for array in shared), None)
    cache, _ = prefill(
        model, jnp.tile(TOKENS[:, :40], (len(tokens), 1)), jnp.asarray(PREFIX_LENGTHS), 64
    )
    return score_tree(model, cache, proposal).logits


def last_paths_alone(model):
    """The logits along each row's last path, from a causal pass."""
    path = paths()[-1]
    rows = []
    for length, tokens in zip(PREFIX_LENGTHS, node_tokens(), strict=True):
        text = TOKENS.copy()
        text[0, length : length + len(path)] = tokens[path]
        rows.append(np.asarray(mcsd.logits(model, text))[0, length : length + len(path)])
    return np.stack(rows)


def loss(model):
    return mcsd.logprobs(model, TOKENS).sum()


def assert_gradient_gives_the_slope(model):
    """Every weight moves along its own gradient, by enough to change the loss alike, so that any wrong one shows."""
    gradients, structure = jax.tree.flatten(jax.device_get(jax.jit(jax.grad(loss))(model)))
    weights = jax.device_get(jax.tree.leaves(model))
    steps = [
        gradient * np.float32(2e-3 / max(np.vdot(gradient, gradient), 1)) for gradient in gradients
    ]

    def moved_by(move):
        """Returns the loss, and the change that the gradient predicts for the step as float32 rounds it."""
        moved = list(map(move, weights, steps))
        logits = np.asarray(mcsd.logits(jax.tree.unflatten(structure, moved), TOKENS), np.float64)[
            0, :-1
        ]
        scores = logits[np.arange(len(logits)), TOKENS[0, 1:]] - np.log(np.exp(logits).sum(-1))
        return np.array(
            [scores.sum(), sum(map(np.vdot, gradients, map(np.subtract, moved, weights)))]
        )

    found, predicted = moved_by(np.add) - moved_by(np.subtract)
    np.testing.assert_allclose(found, predicted, rtol=0.01)


def test_every_family_has_a_published_width():
    covered = {id(FAMILIES[config["model_type"]]) for config in CONFIGS.values()}
    assert [name for name, family in FAMILIES.items() if id(family) not in covered] == []


@pytest.mark.parametrize("name", CONFIGS)
def test_causal_pass_gradient_and_trees_are_right(name):
    model = loaded(name)
    logits = np.asarray(mcsd.logits(model, TOKENS))
    np.testing.assert_allclose(logits[RECORDED_LOGITS], np.load(RECORDED)[name], atol=2e-3)
    in_trees = np.asarray(tree_logits(model, node_tokens()))[:, paths()[-1]]
    np.testing.assert_allclose(in_trees, last_paths_alone(model), atol=2e-3)
    assert_gradient_gives_the_slope(model)


@pytest.mark.parametrize(
    ("name", "on_mesh"),
    [
        ("gpt-oss-20b", False),
        ("gpt-oss-20b", True),
        *thoroughly(*itertools.product(OTHER_KINDS, [False, True])),
    ],
)
def test_16_bits_stay_close(name, on_mesh):
    """Rounding may send a few tokens to another expert, so most tokens must be close, and not all."""
    model = loaded(name, dtype="bfloat16", mesh=mcsd.make_mesh(model=2) if on_mesh else None)
    errors = np.abs(
        np.asarray(mcsd.logits(model, TOKENS))[RECORDED_LOGITS] - np.load(RECORDED)[name]
    ).max(-1)
    # Gemma 4's attention has no scale, so rounding its weights alone moves this figure by 0.36. In bfloat16,
    # `transformers` is off by 0.46.
    assert np.quantile(errors, 0.8) < (0.46 if name == "gemma-4-26B-A4B" else 0.15)
    in_trees = np.asarray(tree_logits(model, node_tokens()))[:, paths()[-1]]
    assert np.median(np.abs(in_trees - last_paths_alone(model)).max(-1)) < 0.15


@pytest.mark.parametrize(
    "name",
    ["Qwen3-30B-A3B", *thoroughly("gpt-oss-20b", "gemma-4-E2B", "Moonlight-16B-A3B", "pythia-1b")],
)
def test_a_tokens_logits_in_16_bits_do_not_depend_on_the_tokens_beside_it(name):
    @functools.partial(jax.jit, static_argnums=(1, 2))
    def first_logits(model, rows, width):
        positions, mask = causal(rows, width)
        tokens = jnp.tile(TOKENS[:, :width], (rows, 1))
        return model.logits(
            mcsd.feed(model, tokens, positions, mask, model.init_cache(rows, 128)).hidden
        )[0, :2]

    model = loaded(name, dtype="bfloat16")
    np.testing.assert_array_equal(first_logits(model, 1, 2), first_logits(model, 3, 32))
