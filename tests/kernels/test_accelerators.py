"""The program that an accelerator gets: its structure when lowered, and its results when a CPU runs it."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.interpreters import mlir

import mcsd_jax as mcsd
from mcsd_jax.checks.enumeration import bias, every_proposal, random_table
from mcsd_jax.core.sampling import policy_logits
from mcsd_jax.kernels import native, platforms
from mcsd_jax.verify import VERIFIERS
from tests import tiny

LAYERS, VOCAB, DEPTH, CHILDREN = 3, 40, 6, 4


@dataclasses.dataclass
class Loop:
    passes: int | None  # None if the host has to ask after each
    carried: str
    operations: list  # in its body, but not in the loops there
    loops: list

    def all_loops(self):
        return [each for loop in self.loops for each in (loop, *loop.all_loops())]

    def steps(self):
        """The passes of the innermost loops in it, which have to wait for one another."""
        return self.passes * max(sum(loop.steps() for loop in self.loops), 1)


def read_program(module):
    functions = {each.attributes["sym_name"].value: each for each in module.body.operations if each.regions}

    def read(operation, loop):
        for each in (each.operation for region in operation.regions for block in region for each in block):
            if each.name == "stablehlo.while":
                # Known if the condition only compares a counter with a constant.
                *_, test, _ = each.regions[0].blocks[0]
                bound = test.operation.name == "stablehlo.compare" and re.search(r"dense<(\d+)>", str(test.operands[1]))
                passes = int(bound[1]) if bound else None
                loop.loops.append(read(each, Loop(passes, " ".join(str(r.type) for r in each.results), [], [])))
            else:
                loop.operations.append((each.name, " ".join(str(result.type) for result in each.results)))
                read(functions[each.attributes["callee"].value] if each.name == "func.call" else each, loop)
        return loop

    return read(functions["main"], Loop(1, "", [], []))


@pytest.fixture(scope="module", params=["cuda", "tpu"])
def rounds(request):
    """The loops over rounds, in a program for a long context that was traced on a CPU."""
    model = tiny.model(vocab=VOCAB, layers=LAYERS, context=8192, placing={"dtype": "bfloat16"})

    def decode(model, tokens, lengths, key, top_p):
        tree, sampling = f"dynamic:size=32,depth={DEPTH},beam=8", mcsd.Sampling(top_p=top_p)
        settings = {"max_new_tokens": 1024, "tree": tree, "verifier": "traversal", "sampling": sampling}
        return mcsd.generate(model, model, tokens, lengths=lengths, key=key, **settings).tokens

    arguments = model, np.zeros((1, 3000), np.int32), np.ones(1, np.int32), jax.random.key(0), 0.9
    text = jax.export.export(jax.jit(decode), platforms=[request.param])(*arguments).mlir_module()
    with mlir.make_ir_context():
        program = read_program(ir.Module.parse(text))
    return [loop for loop in program.loops if any(f"x{VOCAB}xf32" in shape for _, shape in loop.operations)]


def test_the_draft_levels_are_the_only_loop_of_unknown_length_in_a_round(rounds):
    for loop in rounds:
        [levels] = [each for each in loop.all_loops() if each.passes is None]
        assert levels in loop.loops and f"x{VOCAB}xf32" in levels.carried


def test_short_rows_get_a_small_cache_and_every_capacity_is_aligned(rounds):
    capacities = [set(re.findall(rf"<{LAYERS}x1x2x(\d+)x4xbf16>", loop.carried)) for loop in rounds]
    assert capacities == [{"2048"}, {"4096"}]


def test_a_round_only_slices_layers_out_of_the_cache_and_writes_the_path(rounds):
    """Slices feed a product in place. Any conversion, view or join of that size would be a copy."""
    for loop, capacity in zip(rounds, (2048, 4096), strict=True):
        operations = [operation for each in (loop, *loop.all_loops()) for operation in each.operations]
        large = {name for name, shape in operations if re.search(r"x2x\d{4}x4x(bf16|f32|ui16)>", shape)}
        moves = {"func.call", "stablehlo.case", "stablehlo.dynamic_slice", "stablehlo.reshape"}
        assert large - moves == {"stablehlo.dynamic_update_slice"}
        assert (
            sum(name == "stablehlo.dynamic_slice" and f"x{capacity}x4x" in shape for name, shape in operations)
            == 4 * LAYERS
        )


def test_searches_are_short_and_verification_goes_by_level(rounds):
    [levels] = [each for each in rounds[-1].loops if each.passes is None]
    assert max(each.steps() for each in levels.loops) <= 4
    assert max(each.steps() for each in rounds[-1].loops if each is not levels) <= 8


@pytest.fixture(scope="class")
def as_an_accelerator():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platforms, "CPU", platforms.ACCELERATOR)
        patch.setattr(native, "load", lambda: None)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.usefixtures("as_an_accelerator")
class TestOnACpu:
    @pytest.mark.slow
    def test_rows_that_cross_from_stage_to_stage_get_the_tokens_of_plain_decoding(self, monkeypatch):
        monkeypatch.setattr(platforms, "_FIRST_STAGE", 128)
        for name in ("CPU", "ACCELERATOR"):
            monkeypatch.setattr(platforms, name, dataclasses.replace(platforms.ACCELERATOR, prefill_tokens=64))
        settings = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
        target, draft = tiny.pair(context=400, **settings)
        assert [layer.mixer.window for layer in target.architecture.layers] == [None, 20]
        for lengths in ([118, 3], [150, 140]):  # past the first stage in the answer, and in the prompt
            tokens, lengths = tiny.prompts(lengths, width=160)
            result = mcsd.generate(
                target, draft, tokens, lengths=lengths, max_new_tokens=24, tree="2x1", sampling=tiny.GREEDY
            )
            np.testing.assert_array_equal(result.tokens, tiny.greedy_reference(target, tokens, lengths, 24))

    def test_filters_keep_the_tokens_that_a_sort_would(self):
        logits = 3 * np.random.default_rng(0).standard_normal((3, 4, 500), np.float32)
        sampling = mcsd.Sampling(top_k=[7, 0, 0], top_p=[1, 0.8, 0]).for_batch(3)
        kept = jax.jit(lambda logits, sampling: policy_logits(logits, sampling, prefixes))(logits, sampling) > -np.inf
        ranked = -np.sort(-np.asarray(jax.nn.softmax(logits[1]), np.float64))
        counts = [[7] * 4, 1 + (ranked.cumsum(-1) < 0.8).sum(-1), [1] * 4]
        np.testing.assert_array_equal(kept, (-logits).argsort().argsort() < np.array(counts)[..., None])

    def test_traversal_is_exact_with_its_spare_steps(self):
        tree, rule, random = mcsd.Tree([-1, 0, 0, 1, 2, 2]), VERIFIERS["traversal"], np.random.default_rng(0)
        proposals, chances = every_proposal(tree, random_table(random, "zeros"), rule.drawing)
        proposals = dataclasses.replace(proposals, bounds=((1, 3), (3, 3), (3, 3)))
        assert abs(bias(rule.judge, proposals, chances, random_table(random, "dense")).error) < 2e-6


def prefixes():
    return mcsd.Prefix(jnp.zeros((3, 4, 1), jnp.int32), *[jnp.ones((3, 4), jnp.int32)] * 2)
