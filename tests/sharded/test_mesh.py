import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, PartitionSpec

import mcsd_jax as mcsd
from mcsd_jax.core.sharding import Placement
from mcsd_jax.decode.arguments import make_decoder, make_rows
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.lab.bench.shapes import SHAPES
from mcsd_jax.loading.weights import abstract_weights, bytes_per_device
from mcsd_jax.models.families import describe
from mcsd_jax.models.layout import layout
from mcsd_jax.models.source import Source
from mcsd_jax.models.transformer import Transformer
from tests import tiny
from tests.marks import slowly

WIDE = {
    "vocab": 32,
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
}
TOKENS, LENGTHS = tiny.prompts([1, 7, 12, 3])
run = functools.partial(
    mcsd.generate,
    lengths=LENGTHS,
    key=jax.random.key(0),
    max_new_tokens=10,
    tree="2x2",
    sampling=mcsd.Sampling(temperature=[0, 1, 1, 0.7], top_p=0.9),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_checkpoint(
        tmp_path_factory.mktemp("wide"), tiny.config(**WIDE), tiny.params(tiny.config(**WIDE))
    )


@pytest.fixture(scope="module")
def on_one_device():
    return run(*tiny.pair(**WIDE), TOKENS)


def shares(arrays):
    """Each device's part of the bytes."""
    held = np.zeros(8)
    for array in jax.tree.leaves(arrays):
        for shard in array.addressable_shards:
            held[shard.device.id] += shard.data.nbytes
    return held / sum(array.nbytes for array in jax.tree.leaves(arrays))


@pytest.mark.parametrize(
    ("data", "ways", "replicate"), [(2, 4, False), *slowly((1, 8, True), (4, 2, True))]
)
def test_mesh_gives_the_single_device_tokens(folder, on_one_device, data, ways, replicate):
    mesh = mcsd.make_mesh(data=data, model=ways)
    target = mcsd.load_model(folder, mesh=mesh, dtype="float32")
    draft = tiny.model(noise=0.15, placing={"mesh": mesh, "replicate": replicate}, **WIDE)
    result = run(target, draft, TOKENS)
    np.testing.assert_array_equal(result.tokens, on_one_device.tokens)
    assert result.tokens.sharding.shard_shape(result.tokens.shape) == (4 // data, 10)
    np.testing.assert_allclose(shares(target), 1 / ways, rtol=0.05)
    np.testing.assert_allclose(shares(draft), 1 if replicate else 1 / ways, rtol=0.05)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_callers_own_mesh_and_axis_names_work(folder, on_one_device, kind):
    mesh = jax.make_mesh((2, 2, 2), ("dp", "fsdp", "tp"), (kind,) * 3)
    target = mcsd.load_model(
        folder, mesh=mesh, axes={"data": ("dp", "fsdp"), "model": "tp"}, dtype="float32"
    )
    draft = tiny.model(noise=0.15, **WIDE)
    with jax.set_mesh(mesh):
        tokens = jax.device_put(TOKENS, PartitionSpec(("dp", "fsdp")))
        result = jax.jit(run)(target, draft, tokens)
    np.testing.assert_array_equal(result.tokens, on_one_device.tokens)
    assert result.tokens.sharding.shard_shape(result.tokens.shape) == (1, 10)
    np.testing.assert_allclose(
        mcsd.logprobs(target, result.sequences).sum(),
        mcsd.logprobs(tiny.model(**WIDE), on_one_device.sequences).sum(),
        rtol=1e-4,
    )


@pytest.mark.slow
def test_batch_that_the_data_axis_does_not_divide_has_no_padding_row(folder, on_one_device):
    target = mcsd.load_model(folder, mesh=jax.make_mesh((2, 4), ("data", "model")), dtype="float32")
    sampling = mcsd.Sampling(temperature=[0, 1, 1], top_p=0.9)
    result = run(
        target, tiny.model(noise=0.15, **WIDE), TOKENS[:3], lengths=LENGTHS[:3], sampling=sampling
    )
    for got, expected in zip(jax.tree.leaves(result), jax.tree.leaves(on_one_device), strict=True):
        np.testing.assert_allclose(got, expected[:3], atol=1e-4)


@pytest.mark.parametrize("ways", [2, 4])
@pytest.mark.slow
def test_heads_that_do_not_divide_are_replicated(ways):
    settings = {
        "vocab": 17,
        "hidden_size": 24,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "layers": 1,
    }
    target = tiny.model(placing={"mesh": mcsd.make_mesh(model=ways)}, **settings)
    result = run(target, tiny.model(noise=0.15, **settings), TOKENS, sampling=tiny.GREEDY)
    np.testing.assert_array_equal(
        result.tokens, tiny.greedy_reference(tiny.model(**settings), TOKENS, LENGTHS, 10)
    )
    assert target.placement.split == ({"heads", "ff"} if ways == 2 else {"ff"})


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_each_device_is_given_only_its_shard(tmp_path, monkeypatch, family):
    from mcsd_jax.loading import weights

    settings, sizes, allocate = tiny.config(model_type=family, **WIDE), [], weights._aligned
    tiny.write_checkpoint(tmp_path, settings, tiny.params(settings))
    monkeypatch.setattr(
        weights,
        "_aligned",
        lambda shape, dtype: sizes.append(math.prod(shape)) or allocate(shape, dtype),
    )
    model = mcsd.load_model(tmp_path, mesh=mcsd.make_mesh(model=8), dtype="float32")
    assert max(sizes) == max(
        array.addressable_shards[0].data.size for array in jax.tree.leaves(model)
    )
    assert all(
        np.array_equal(array, tiny.params(settings)[name])
        for name, array in mcsd.to_params(model).items()
    )


def test_saved_model_restores_onto_any_mesh(folder, tmp_path):
    mcsd.save_model(
        mcsd.load_model(folder, mesh=mcsd.make_mesh(data=2, model=4), dtype="float32"), tmp_path
    )
    for mesh, share in (
        (mcsd.make_mesh(model=8), 1 / 8),
        (jax.make_mesh((4, 2), ("data", "model")), 1 / 2),
        (None, 1),
    ):
        restored = mcsd.load_model(tmp_path, mesh=mesh, dtype="float32")
        assert all(
            map(np.array_equal, jax.tree.leaves(restored), jax.tree.leaves(tiny.model(**WIDE)))
        )
        assert shares(restored).max() == pytest.approx(share, rel=0.05)
    assert not any(array.committed for array in jax.tree.leaves(restored)), (
        "it must be free to draft for a sharded target"
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda: {"mesh": mcsd.make_mesh(data=4, model=4)}, "needs 16 devices"),
        (lambda: {"mesh": jax.make_mesh((8,), ("x",))}, "axes="),
        (lambda: {"mesh": mcsd.make_mesh(), "axes": {"model": "tp"}}, "at most once"),
        (
            lambda: {"mesh": mcsd.make_mesh(), "axes": {"batch": "data"}},
            "'data', 'fsdp' and 'model'",
        ),
        (lambda: {"axes": {"model": "tp"}}, "mesh="),
    ],
)
def test_bad_mesh_is_named(folder, options, cause):
    with pytest.raises(ValueError, match=cause):
        mcsd.load_model(folder, **options())


def round_text(layers):
    mesh, settings = (
        mcsd.make_mesh(data=2, model=4),
        WIDE | {"context": 400, "hidden_size": 64, "head_dim": 16},
    )
    target = tiny.model(layers=layers, placing={"mesh": mesh}, **settings)
    draft = tiny.model(layers=1, placing={"mesh": mesh, "replicate": True}, **settings)
    # The tree has 8 nodes, so a CPU pads none.
    decoder = make_decoder(target, draft, mcsd.Plan(tree="1x2x2"), max_new_tokens=200)
    rows = make_rows(decoder, TOKENS, lengths=LENGTHS, key=jax.random.key(0))
    state = jax.jit(Decoder.start)(decoder, rows)
    np.testing.assert_allclose(shares(state.cache.layers), 1 / 8)
    return (
        jax.jit(lambda each, state: each.advance(state, each.draft_and_score(state)))
        .lower(decoder, state)
        .compile()
        .as_text()
    )


def collectives(text, kind):
    """The number of elements in each such operation's result."""
    results = re.findall(rf"= (.*?) {kind}(?:-start)?\(", text)
    return [
        sum(
            math.prod(map(int, re.findall(r"\d+", shape)))
            for shape in re.findall(r"\[[\d,]*\]", each)
        )
        for each in results
    ]


@pytest.mark.slow
def test_round_has_two_all_reduces_per_layer_and_gathers_no_weights_or_cache():
    shallow, deep, hidden, logits = round_text(1), round_text(3), 2 * 8 * 64, 2 * 8 * 32
    # One is the embedding's, and the rest the layers'.
    assert collectives(shallow, "all-reduce").count(hidden) == 1 + 2 * 1
    assert collectives(deep, "all-reduce").count(hidden) == 1 + 2 * 3
    assert collectives(deep, "all-gather").count(logits) == 1
    for kind in ("all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter"):
        # The smallest matrix or cache has 4 times that.
        assert max(collectives(deep, kind), default=0) <= hidden
        if kind == "all-reduce":  # besides, a few single numbers that steer loops
            assert set(collectives(deep, kind)) - {hidden} <= set(range(8))
        else:
            assert collectives(deep, kind) == collectives(shallow, kind)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_training_with_rollouts_compiles_once_and_follows_each_steps_weights(compilations, kind):
    mesh, settings = (
        jax.make_mesh((2, 4), ("data", "model"), (kind,) * 2),
        tiny.config(layers=1, **WIDE),
    )
    draft, optimizer = tiny.model(noise=0.15, layers=1, **WIDE), optax.sgd(0.05)
    sampling = mcsd.Sampling(temperature=[0, 0.8, 0.8, 0.8], top_k=8)

    @jax.jit
    def train_step(params, state, draft, key):
        result = run(
            mcsd.from_params(settings, params, mesh=mesh), draft, TOKENS, key=key, sampling=sampling
        )

        def loss(params):
            model = mcsd.from_params(settings, params, mesh=mesh)
            policy = mcsd.logprobs(model, result.sequences, sampling=sampling)
            return jnp.where(
                result.answer_mask, mcsd.logprobs(model, result.sequences), 0
            ).sum() / 10, policy

        gradients, policy = jax.grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, result, policy

    with jax.set_mesh(mesh):
        params = mcsd.to_params(mcsd.from_params(settings, tiny.params(settings), mesh=mesh))
        state, steps = optimizer.init(params), []
        for step in range(3):
            before = jax.device_get(params)
            params, state, result, policy = train_step(params, state, draft, jax.random.key(step))
            steps.append((before, *jax.device_get((result, policy))))
    assert compilations.count("jit(train_step)") == 1
    for before, result, policy in steps:
        expected = tiny.greedy_reference(mcsd.from_params(settings, before), TOKENS, LENGTHS, 10)
        np.testing.assert_array_equal(result.tokens[0], expected[0])
        np.testing.assert_allclose(
            policy[result.answer_mask], result.sampling_logprobs.ravel(), atol=1e-4
        )
    assert len({tuple(result.tokens[0]) for _, result, _ in steps}) == 3


def abstract_model(name, placement):
    architecture = describe(SHAPES[name])
    placement = placement.dividing(architecture.divisible_axes)
    return Transformer(
        architecture,
        abstract_weights(layout(architecture), jnp.bfloat16, placement),
        Source(SHAPES[name]),
        placement,
    )


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.slow
def test_whole_loop_lowers_for_a_70b_target(platform):
    mesh = mcsd.make_mesh(model=8)
    target = abstract_model("llama-3-70b", Placement.on(mesh))
    draft = abstract_model("llama-3.2-1b", Placement.on(mesh, replicate=True))
    loop = jax.jit(
        lambda *models, tokens, key: mcsd.generate(*models, tokens, key=key, max_new_tokens=1024)
    )
    tokens = jax.ShapeDtypeStruct((8, 3000), jnp.int32)
    exported = jax.export.export(loop, platforms=[platform])(
        target, draft, tokens=tokens, key=jax.random.key(0)
    )
    assert (exported.platforms, exported.nr_devices) == ((platform,), 8)
    assert exported.out_avals[0].shape == (8, 1024)
    barriers = re.findall(r"optimization_barrier .* : (.*) loc", exported.mlir_module())
    meant = (
        r"tensor<8x8x\d+x(64|128)xbf16>",  # attention's queries
        r"(tensor<(80|16)x8x8x\d{1,2}x(64|128)xbf16>(, )?){2}",  # the few tokens that the cache is to get
        r"tensor<8x\d+x128256xf32>, tensor<ui32>, tensor<8x\d+x1xui32>",  # a pass of a filter's search
    )
    others = {each for each in barriers if not re.fullmatch("|".join(meant), each)}
    assert barriers and not others, "what only a CPU needs must not reach an accelerator"
    # These are the weights' share of the 22.9 GB in docs/accelerators.md.
    sizes = [
        bytes_per_device(layout(model.architecture), jnp.bfloat16, model.placement)
        for model in (target, draft)
    ]
    assert [round(size / 1e9, 2) for size in sizes] == [17.64, 2.47]


@pytest.mark.parametrize(
    "kind", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.slow
def test_fsdp_axis_splits_the_weights_and_changes_no_token(folder, on_one_device, kind, tmp_path):
    mesh = jax.make_mesh((2, 2, 2), ("dp", "fsdp", "tp"), (kind,) * 3)
    placing = {"mesh": mesh, "axes": {"data": "dp", "fsdp": "fsdp", "model": "tp"}}
    target = mcsd.load_model(folder, dtype="float32", **placing)
    draft = tiny.model(noise=0.15, placing=placing | {"replicate": True}, **WIDE)
    mcsd.save_model(target, tmp_path)
    for model in (
        target,
        mcsd.load_model(tmp_path, **placing),
        tiny.model(placing=placing, **WIDE),
    ):
        np.testing.assert_allclose(shares(model), 1 / 4, atol=0.01)
    np.testing.assert_allclose(shares(draft), 1)
    np.testing.assert_array_equal(run(target, draft, TOKENS).tokens, on_one_device.tokens)
