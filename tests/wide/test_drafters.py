"""Every kind of drafter at a published width. Users' compiler must give what it gives with its optimisations off."""

import dataclasses

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.core.subset import Subset
from mcsd_jax.decode.arguments import make_decoder, make_rows
from mcsd_jax.lab.bench.shapes import drafter_design
from mcsd_jax.lab.train import unrolled
from mcsd_jax.loading.drafter_configs import OURS, design_of
from tests import published_widths, tiny
from tests.published_widths import CONFIGS, TOKENS, VOCAB

pytestmark = pytest.mark.wide

UNOPTIMISED = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}
TARGETS = {"mtp": "Moonlight-16B-A3B", "assistant": "gemma-4-E2B"}


def design(kind, target):
    if kind == "mtp":
        config = {**target.source.config, "num_nextn_predict_layers": 1, OURS: {"kind": "mtp"}}
        return design_of(config, **target.architecture.shape)
    if kind == "assistant":
        text = CONFIGS[TARGETS[kind]] | {
            "hidden_size": 256,
            "num_attention_heads": 4,
            "hidden_size_per_layer_input": 0,
        }
        config = {
            "architectures": ["Gemma4AssistantForCausalLM"],
            "model_type": "gemma4_assistant",
            "text_config": text,
        }
        config |= {
            "use_ordered_embeddings": True,
            "num_centroids": 32,
            "centroid_intermediate_top_k": 8,
        }
        network = design_of(config, **target.architecture.shape)
        return dataclasses.replace(network, subset=Subset.of(np.arange(VOCAB), VOCAB))
    network = drafter_design(kind, target.architecture)
    one_layer = dataclasses.replace(network.architecture, layers=network.architecture.layers[:1])
    return dataclasses.replace(
        network, architecture=one_layer, **{} if kind == "eagle3" else {"causal": (False,)}
    )


def pair(kind):
    name = TARGETS.get(kind, "Qwen3-1.7B")
    target = mcsd.from_params(CONFIGS[name], published_widths.params(name))
    if kind == "model":
        return target, target
    network = design(kind, target)
    width = network.architecture.width
    weights = {
        path: published_widths.tensor(path, each.shape, width)
        for path, each in network.layout().items()
    }
    return target, mcsd.TreeDrafter(dataclasses.replace(network, weights=jax.device_put(weights)))


def optimised_and_not(function, *arguments):
    lowered = jax.jit(function).lower(*arguments)
    return [jax.device_get(lowered.compile(options)(*arguments)) for options in (None, UNOPTIMISED)]


@pytest.mark.parametrize(
    "kind", ["model", "eagle3", "dflash", "dflash2", "dspark", "mtp", "assistant"]
)
def test_a_batch_of_trees_is_drafted_alike(kind):
    target, drafter = pair(kind)
    head = tiny.random_head(drafter) if kind == "model" else None
    decoder = make_decoder(
        target, drafter, mcsd.Plan(tree="4x2", use_head=bool(head)), max_new_tokens=4, head=head
    )
    rows = make_rows(
        decoder, np.tile(TOKENS[:, :32], (2, 1)), lengths=[32, 9], key=jax.random.key(0)
    )

    def drafted(decoder, rows):
        return decoder.propose(decoder.start(rows))[0]

    found, expected = optimised_and_not(drafted, decoder, rows)
    assert (expected.q.sum(-1) > 0.99).sum() >= 10
    np.testing.assert_array_equal(found.tokens, expected.tokens)
    np.testing.assert_allclose(found.q, expected.q, atol=1e-5, rtol=2e-3)


@pytest.mark.parametrize("kind", ["eagle3", "dflash2", "mtp"])
def test_a_drafter_is_trained_alike(kind):
    target, drafter = pair(kind)
    rows = target.weights["output.weight"]
    batch = unrolled.Batch(
        TOKENS, np.array([75]), np.arange(8, 72, 1 if kind == "eagle3" else 16)[None]
    )

    def loss(weights, target, rows):
        network = dataclasses.replace(drafter.expander, weights=weights)
        return unrolled.mean_loss(unrolled.score(network, target, rows, jax.device_put(batch), 3))

    found, expected = optimised_and_not(jax.grad(loss), drafter.expander.weights, target, rows)
    for path, gradient in expected.items():
        if "router_offsets" in path:  # These only choose the experts, so they have no gradient.
            assert not found[path].any()
            continue
        assert np.linalg.norm(found[path] - gradient) < 1e-3 * np.linalg.norm(gradient), path
