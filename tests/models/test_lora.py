"""Adapters that we add, train and save, and the model among Flax's own tools."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import mcsd_jax as mcsd
from mcsd_jax.loading.identity import model_identity
from tests import families, layouts, tiny
from tests.fixtures.make_fixtures import CONFIGS, TOKENS
from tests.marks import slowly, thoroughly

KEY = jax.random.key(0)
PROMPTS = np.array([[1, 2, 3], [4, 5, 6]])


def trained(base, **options):
    """An adapter whose every factor is far from 0."""
    model = mcsd.add_lora(base, **{"rank": 2, "alpha": 3, "key": KEY} | options)
    random = np.random.default_rng(0)

    def moved(factor):
        return factor + random.normal(scale=0.1, size=factor.shape).astype(np.float32)

    nnx.update(model, jax.tree.map(moved, nnx.state(model, nnx.LoRAParam)))
    return model


def test_new_adapter_changes_nothing_and_shares_its_base():
    base = tiny.model()
    model = mcsd.add_lora(base, rank=2, key=KEY)
    np.testing.assert_allclose(mcsd.logits(model, PROMPTS), mcsd.logits(base, PROMPTS), atol=1e-6)
    assert len(model.adapters) == 10 and not base.adapters
    assert all(model.weights[path] is weight for path, weight in base.weights.items())


@pytest.mark.slow
def test_adapted_model_decodes_and_saves_like_its_merged_weights(tmp_path):
    model = trained(tiny.model(), modules=["v_proj", "layers.1.mlp.down_proj"])
    assert list(model.adapters) == ["blocks.0.key_value", "blocks.1.key_value", "blocks.1.down"]
    mcsd.save_model(model, tmp_path, format="safetensors")
    merged = mcsd.load_model(tmp_path, dtype="float32")
    result = mcsd.generate(model, tiny.model(), PROMPTS, key=KEY, max_new_tokens=8, tree="2x1")
    scores = mcsd.logprobs(merged, result.sequences)[:, 3:]
    np.testing.assert_allclose(result.logprobs, scores, atol=1e-4)
    assert np.abs(mcsd.logprobs(tiny.model(), result.sequences)[:, 3:] - scores).max() > 0.01


@pytest.mark.slow
def test_pipeline_takes_an_adapter_and_its_updates(folders, compilations):
    base = mcsd.load_model(folders[0], dtype="float32")
    model = trained(base)
    pipe = mcsd.Pipeline(
        mcsd.add_lora(base, rank=2, alpha=3, key=KEY), mcsd.quantize(model), tiny.tokenizer()
    )
    plain = mcsd.Pipeline(base, tokenizer=tiny.tokenizer())
    ask = functools.partial(
        pipe.generate, [1, 2, 3], max_new_tokens=6, seed=0, tree="2", temperature=0.7, top_k=20
    )
    ask()
    pipe.update(target=model)
    compilations.clear()
    answer = ask()
    assert not compilations
    text = [[1, 2, 3, *answer.tokens]]
    expected = mcsd.logprobs(
        model, text, sampling=mcsd.Sampling(temperature=0.7, top_k=20), tolerance=1e-4
    )
    np.testing.assert_allclose(answer.sampling_logprobs, expected[0, 3:], atol=1e-4)
    assert (
        answer.to_dict(logprobs=True)["sampling_logprobs"]
        == answer.sampling_logprobs
        != answer.logprobs
    )
    plain.update(target=model)
    np.testing.assert_allclose(mcsd.logits(plain.target, text), mcsd.logits(model, text), atol=1e-4)
    with pytest.raises(mcsd.InputError, match="another alpha"):
        pipe.update(target=trained(base, alpha=5))


def assert_opens(model, folder, base, tokens):
    import peft
    import torch

    mcsd.save_adapter(model, folder)
    ours = mcsd.logits(model, tokens)
    with torch.no_grad():
        before = base(torch.tensor(tokens)).logits
        theirs = peft.PeftModel.from_pretrained(base, folder).eval()(torch.tensor(tokens)).logits
    assert (theirs - before).abs().max() > 0.05
    np.testing.assert_allclose(ours, theirs, atol=3e-4)
    np.testing.assert_allclose(
        mcsd.logits(mcsd.load_model(folder, dtype="float32"), tokens), ours, atol=3e-4
    )


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        *("llama", "gpt2", "qwen3-moe", "gemma3-wrapped"),
        *thoroughly(
            "gpt-neox",
            "gpt-oss",
            "phi3",
            "deepseek-v3",
            "qwen3-next",
            "qwen3.5-moe",
            "gemma4-moe",
            "mixtral",
        ),
    ],
)
def test_peft_opens_a_saved_adapter(name, tmp_path):
    import torch
    import transformers

    folder = tiny.write_checkpoint(tmp_path / "base", CONFIGS[name], families.tensors(name))
    loader = (
        transformers.AutoModelForImageTextToText
        if "wrapped" in name
        else transformers.AutoModelForCausalLM
    )
    model = trained(mcsd.load_model(folder, dtype="float32"))
    assert_opens(
        model, tmp_path / "adapter", loader.from_pretrained(folder, dtype=torch.float32), TOKENS
    )


@pytest.mark.torch
def test_peft_opens_an_adapter_that_was_trained_on_a_4_bit_base(tmp_path):
    import torch
    import transformers

    folder, floats = layouts.write(tmp_path / "base", "compressed w4a16")
    model = mcsd.add_lora(mcsd.load_model(folder, dtype="float32"), key=KEY)
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.LoRAParam)
    gradient = nnx.grad(
        lambda model: -mcsd.logprobs(model, TOKENS).mean(), argnums=nnx.DiffState(0, nnx.LoRAParam)
    )
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, gradient(model)))
    before = mcsd.logprobs(model, TOKENS).sum()
    for _ in range(3):
        step(model, optimizer)
    assert mcsd.logprobs(model, TOKENS).sum() > before
    widened = tiny.write_checkpoint(tmp_path / "floats", layouts.CONFIG, floats)
    base = transformers.AutoModelForCausalLM.from_pretrained(widened, dtype=torch.float32)
    assert_opens(model, tmp_path / "adapter", base, TOKENS)
    with pytest.raises(mcsd.InputError, match="save_adapter"):
        mcsd.save_model(model, tmp_path / "whole")


MESHES = {
    "one device": lambda: None,
    "auto": lambda: mcsd.make_mesh(data=2, model=2),
    "explicit": lambda: jax.make_mesh((2, 2), ("fsdp", "model")),
}


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["one device", "auto", *thoroughly("explicit")])
def test_step_of_grpo_compiles_once_and_raises_the_reward(devices, compilations):
    mesh = MESHES[devices]()
    model = mcsd.add_lora(tiny.model(layers=1, placing={"mesh": mesh}), rank=4, key=KEY)

    @nnx.jit
    def grpo_step(model, optimizer, key):
        rollouts = mcsd.generate(model, None, PROMPTS, key=key, samples=8, max_new_tokens=6)
        rewards = (rollouts.tokens < 4).mean(1, keepdims=True)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)

        def loss(model):
            return -(
                advantages * mcsd.logprobs(model, rollouts.sequences) * rollouts.answer_mask
            ).mean()

        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model))
        return rewards.mean()

    with jax.set_mesh(mesh):
        optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.LoRAParam)
        rewards = [float(grpo_step(model, optimizer, jax.random.key(step))) for step in range(30)]
    assert compilations.count("jit(grpo_step)") == 1
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.2


@pytest.mark.slow
def test_sharded_experts_give_the_same_logits_and_the_same_file(tmp_path):
    alone = trained(families.model("gpt-oss"))
    sharded = trained(families.model("gpt-oss", placing={"mesh": mcsd.make_mesh(fsdp=2, model=2)}))
    np.testing.assert_allclose(
        mcsd.logits(sharded, PROMPTS), mcsd.logits(mcsd.merge_lora(alone), PROMPTS), atol=2e-4
    )
    for name, model in {"alone": alone, "sharded": sharded}.items():
        mcsd.save_adapter(model, tmp_path / name)
    assert len({path.read_bytes() for path in tmp_path.glob("*/*.safetensors")}) == 1


@pytest.mark.parametrize(
    ("devices", "bits"), [("auto", 4), *slowly(("one device", 4), ("explicit", None))]
)
def test_flax_knows_the_shapes_and_the_shardings(devices, bits):
    mesh = MESHES[devices]()
    base = tiny.model(
        layers=1, placing={"mesh": mesh}, hidden_size=64, intermediate_size=64, head_dim=16
    )
    base = mcsd.quantize(base, bits=bits) if bits else base
    model = mcsd.add_lora(base, key=KEY)
    abstract = nnx.eval_shape(lambda base: mcsd.add_lora(base, key=KEY), base)
    assert [*map(jnp.shape, jax.tree.leaves(abstract))] == [*map(jnp.shape, jax.tree.leaves(model))]
    specs = dict(nnx.to_flat_state(nnx.get_partition_spec(nnx.state(abstract))))
    if mesh is not None:
        assert specs["blocks", 0, "query", "weight"].get_value()[0] == "model"
        for path, variable in nnx.to_flat_state(nnx.state(model)):
            described = jax.NamedSharding(mesh, specs[path].get_value())
            assert all(
                described.is_equivalent_to(array.sharding, array.ndim)
                for array in jax.tree.leaves(variable)
            )


def test_adapters_that_differ_only_in_their_settings_are_told_apart():
    settings = [
        {"modules": ["k_proj"]},
        {"modules": ["v_proj"]},
        {"modules": ["v_proj"], "alpha": 5},
    ]
    models = [trained(tiny.model(layers=1), **each) for each in settings]
    assert len({model_identity(model) for model in models}) == 3


def test_bad_requests_are_named(tmp_path):
    base = tiny.model()
    model = mcsd.add_lora(base, rank=2, key=KEY)
    (tmp_path / "notes.txt").touch()
    for message, call in {
        "'lm_head'.*q_proj, k_proj": lambda: mcsd.add_lora(base, key=KEY, modules=["lm_head"]),
        "one or more names": lambda: mcsd.add_lora(base, key=KEY, modules=[]),
        "rank must be at least 1": lambda: mcsd.add_lora(base, key=KEY, rank=0),
        "key must be": lambda: mcsd.add_lora(base, key=0),
        "adapter already": lambda: mcsd.add_lora(model, key=KEY),
        "has no adapter": lambda: mcsd.save_adapter(base, tmp_path / "new"),
        "holds other files": lambda: mcsd.save_adapter(model, tmp_path),
    }.items():
        with pytest.raises((mcsd.InputError, mcsd.InputTypeError), match=message):
            call()
