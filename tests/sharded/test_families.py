"""Recurrent, sliding and shared layers, and experts, on a mesh."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.interpreters import mlir

import mcsd_jax as mcsd
from mcsd_jax.core.sharding import Placement
from mcsd_jax.lab.bench.shapes import SHAPES
from tests import families, tiny
from tests.decode.test_distribution import LEAST_P_VALUE, VOCAB, p_values
from tests.fixtures.make_fixtures import CONFIGS, TOKENS
from tests.marks import slowly, thoroughly
from tests.sharded.test_mesh import abstract_model, shares

# `transformers` has these sizes as its defaults.
FURTHER_SHAPES = {
    "qwen3-next-80b": {"model_type": "qwen3_next"},
    "gpt-oss-120b": {"model_type": "gpt_oss"},
    "deepseek-v3": {"model_type": "deepseek_v3"},
    "glm-4.5-air": {"model_type": "glm4_moe", "head_dim": 128},
    "phi-3-mini": {"model_type": "phi3"},
    "olmo-2-7b": {"model_type": "olmo2"},
    "olmo-3-7b": {"model_type": "olmo3"},
    "gpt-neox-20b": {"model_type": "gpt_neox"},
}


@pytest.fixture
def placing():
    return {"mesh": mcsd.make_mesh(data=2, model=4)}


@families.each(pytest.mark.slow)
def test_logits_equal_those_of_transformers_and_the_weights_are_split(name, placing, tmp_path):
    folder = tiny.write_checkpoint(tmp_path, CONFIGS[name], families.tensors(name))
    model = mcsd.load_model(folder, dtype="float32", **placing)
    np.testing.assert_allclose(mcsd.logits(model, TOKENS), families.OUTPUTS[name], atol=1e-4)
    for path, array in model.weights.items():
        if path.endswith(
            (
                "expert_up.weight",
                "expert_down.weight",
                "delta_value.weight",
                "key_up.values",
                "embedding.weight",
            )
        ):
            np.testing.assert_allclose(shares(array), 1 / 4, err_msg=path)


@families.each(pytest.mark.thorough)
def test_tree_logits_equal_those_of_each_path_alone(name, placing):
    assert families.tree_error(name, **placing) < 1e-4


@families.each(pytest.mark.thorough)
def test_deep_trees_with_an_imperfect_draft_give_the_targets_text(name, placing):
    target, draft = (
        families.model(name, placing=placing, context=400),
        families.model(name, 0.1, context=400),
    )
    families.assert_rounds_follow_the_text(
        target, draft, families.model(name, context=400), tree="3x2x1x1x1"
    )


@families.each(pytest.mark.thorough)
def test_loop_samples_the_target(name, placing):
    target, draft = (
        families.model(name, placing=placing, vocab=VOCAB),
        families.model(name, 0.5, vocab=VOCAB),
    )
    assert min(p_values(target, draft, tree="2x2", verifier="traversal")) > LEAST_P_VALUE


def loops_of_unknown_length(module):
    functions = {
        each.attributes["sym_name"].value: each for each in module.body.operations if each.regions
    }

    def has_known_length(loop):  # Its condition only compares a counter with a constant.
        *_, test, _ = loop.regions[0].blocks[0]
        return test.operation.name == "stablehlo.compare" and re.search(
            r"dense<\d+>", str(test.operands[1])
        )

    def count(operation):
        if operation.name == "func.call":
            return count(functions[operation.attributes["callee"].value].operation)
        inner = sum(
            count(each.operation)
            for region in operation.regions
            for block in region
            for each in block
        )
        return inner + (operation.name == "stablehlo.while" and not has_known_length(operation))

    return count(functions["main"].operation)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize(
    "name",
    [
        *slowly("qwen3.5-35b-a3b"),
        *thoroughly(
            "qwen3.5-9b",
            "gemma-4-e2b",
            "qwen3-30b-a3b",
            "mixtral-8x7b",
            "smollm3-3b",
            *FURTHER_SHAPES,
        ),
    ],
)
def test_loop_lowers_at_a_published_size_with_no_wait_in_a_layer(
    name, platform, placing, monkeypatch
):
    monkeypatch.setitem(SHAPES, name, (SHAPES | FURTHER_SHAPES)[name])
    target = abstract_model(name, Placement.on(placing["mesh"]))
    options = {"max_new_tokens": 256, "tree": "dynamic:size=16,depth=4", "lookup": False}
    draft = tiny.Bigram(jax.ShapeDtypeStruct((target.vocab_size,) * 2, jnp.float32))
    loop = jax.jit(
        lambda *models, tokens, key: mcsd.generate(*models, tokens, key=key, **options).tokens
    )
    tokens = jax.ShapeDtypeStruct((2, 300), jnp.int32)
    exported = jax.export.export(loop, platforms=[platform])(
        target, draft, tokens=tokens, key=jax.random.key(0)
    )
    with mlir.make_ir_context():
        loops = loops_of_unknown_length(ir.Module.parse(exported.mlir_module()))
    assert loops == 4, "each model's prefill, the rounds and the draft's levels"
