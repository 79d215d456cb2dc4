"""The rollout engine inside Tunix's own cluster and GRPO learner."""

import functools

import jax
import numpy as np
import optax
import pytest

import mcsd_jax as mcsd
from tests import tiny

pytestmark = pytest.mark.tunix

CONFIG = tiny.config(vocab=264, context=128, rope_theta=1e6, rms_norm_eps=1e-5)
PROMPTS = ["Hi", "Hi", "A longer one", "A longer one"]
GEMMA = tiny.config(
    vocab=264,
    context=128,
    layers=6,  # The sixth layer is the first that sees the whole text.
    model_type="gemma3_text",
    num_key_value_heads=1,
    query_pre_attn_scalar=4,
    sliding_window=6,
    tie_word_embeddings=True,
)
# These are the modules that Tunix's own example of GRPO adapts.
GEMMA_LORA = {
    "module_path": ".*q_einsum|.*kv_einsum|.*gate_proj|.*down_proj|.*up_proj|.*attn_vec_einsum"
}


def llama(folder, mesh):
    from tunix.models.llama3 import model, params

    sizes = model.ModelConfig(
        2, 264, 16, 32, num_heads=4, head_dim=4, num_kv_heads=2, rope_theta=10**6, norm_eps=1e-5
    )
    tiny.write_checkpoint(folder, CONFIG, tiny.params(CONFIG))
    return params.create_model_from_safe_tensors(str(folder), sizes, mesh, np.float32)


def gemma(folder, mesh):
    from tunix.models.gemma3 import model, params_safetensors

    sizes = {
        "num_layers": 6,
        "num_embed": 264,
        "embed_dim": 16,
        "hidden_dim": 32,
        "num_heads": 4,
        "head_dim": 4,
    }
    sizes |= {
        "num_kv_heads": 1,
        "sliding_window_size": 6,
        "global_base_frequency": 10**6,
        "param_dtype": np.float32,
    }
    tensors = tiny.params(GEMMA)
    tensors["model.norm.weight"] -= (
        2  # Otherwise the tied embeddings make each token repeat itself.
    )
    tiny.write_checkpoint(folder, GEMMA, tensors)
    return params_safetensors.create_model_from_safe_tensors(
        str(folder), model.ModelConfig(**sizes), mesh, np.float32
    )


def with_lora(model, mesh, **rule):
    import qwix
    from flax import nnx

    with jax.set_mesh(mesh):
        provider = qwix.LoraProvider(rank=4, alpha=6.0, **rule)
        return qwix.apply_lora_to_model(
            model, provider, **model.get_model_input(), rngs=nnx.Rngs(0)
        )


def cluster(folder, shape=(1, 1), described=CONFIG, load=llama, lora=None, **rollout):
    from tunix.rl import rl_cluster
    from tunix.rl.rollout import base_rollout

    from mcsd_jax.integrations.tunix import SpeculativeRollout

    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), ("fsdp", "tp"))
    reference = load(folder, mesh)
    actor = load(folder, mesh) if lora is None else with_lora(reference, mesh, **lora)
    if "weight_qtype" in (
        lora or {}
    ):  # Tunix needs a reference whose weights are held as the actor's are.
        reference = with_lora(reference, mesh, **lora)
    (tokenizer := tiny.tokenizer()).pad_token = "<start>"
    draft = mcsd.from_params(CONFIG, tiny.params(CONFIG, noise=0.1))
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(
            (rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT), mesh
        ),
        rollout_engine=functools.partial(
            SpeculativeRollout, config=described, draft=draft, tree="2x1", slots=2
        ),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.adam(0.02), eval_every_n_steps=9, max_steps=2
        ),
        rollout_config=base_rollout.RolloutConfig(
            **{
                "max_tokens_to_generate": 8,
                "max_prompt_length": 16,
                "return_logprobs": True,
                **rollout,
            }
        ),
    )
    return rl_cluster.RLCluster(
        actor=actor, reference=reference, tokenizer=tokenizer, cluster_config=config
    )


def assert_rollouts_follow_the_actor(cluster):
    """By Tunix's own scoring of its own model."""
    from flax import nnx
    from tunix.rl import common

    output, engine = cluster.generate(PROMPTS), cluster.rollout
    real = np.arange(8) < np.array([len(row) for row in output.tokens])[:, None]
    prompts, answers = output.left_padded_prompt_tokens, np.full(real.shape, engine.pad_id())
    answers[real] = np.concatenate(output.tokens)
    ends = {"pad_id": engine.pad_id(), "eos_id": engine.eos_id()}
    theirs = common.compute_per_token_logps(
        *nnx.split(cluster.actor_trainer.model), prompts, answers, temperature=0.9, **ends
    )
    # A random model may sample the pad token. Tunix hides that from the tokens after it, so it scores another text.
    is_pad = answers == engine.pad_id()
    same = real & (np.cumsum(is_pad, axis=1) == is_pad)
    assert same.sum() > real.sum() / 2
    np.testing.assert_allclose(np.concatenate(output.logprobs)[same[real]], theirs[same], atol=1e-3)
    np.testing.assert_allclose(
        cluster.get_old_per_token_logps(prompts, answers)[same], theirs[same], atol=1e-3
    )
    assert output.text[0] != output.text[1] and engine.latest.stats.accepted.sum() > 0
    return output


def train_two_steps(cluster):
    from tunix.rl.grpo import grpo_learner

    def letters(prompts, completions, **_):
        return [float(sum(map(str.isalpha, text))) for text in completions]

    learner = grpo_learner.GRPOLearner(
        cluster, grpo_learner.GRPOConfig(num_generations=2, num_iterations=1), letters
    )
    learner.train([{"prompts": np.array(PROMPTS[::2])}] * 2)


def test_grpo_trains_on_rollouts_that_follow_its_actor(tmp_path):
    made = cluster(tmp_path, (2, 2))
    assert assert_rollouts_follow_the_actor(made).text != made.generate(PROMPTS).text, (
        "each call draws anew"
    )
    before = np.array(made.rollout.target.weights["output.weight"])
    train_two_steps(made)
    assert np.abs(made.rollout.target.weights["output.weight"] - before).max() > 0.01
    assert_rollouts_follow_the_actor(made)


def test_grpo_trains_an_adapter_of_gemma_3(tmp_path):
    made = cluster(tmp_path, described=GEMMA, load=gemma, lora=GEMMA_LORA, top_k=50)
    base = made.rollout.target.weights["blocks.0.query.weight"]
    train_two_steps(made)
    target = made.rollout.target
    assert target.weights["blocks.0.query.weight"] is base, "a sync copies only the adapter"
    assert len(target.adapters) == 5 * 6
    assert all(np.abs(lora.b.get_value()).max() > 0.01 for lora in target.adapters.values())
    assert_rollouts_follow_the_actor(made)


def test_rollouts_follow_an_adapter_on_a_quantised_and_sharded_llama(tmp_path):
    from flax import nnx

    lora = {"module_path": ".*(q|v|o|up)_proj", "weight_qtype": "nf4", "tile_size": 4}
    made = cluster(tmp_path, (2, 2), lora=lora)
    actor = made.actor_trainer.model
    nnx.update(actor, jax.tree.map(lambda factor: factor + 0.02, nnx.state(actor, nnx.LoRAParam)))
    made.sync_weights()
    assert_rollouts_follow_the_actor(made)


def test_adapter_that_the_engine_would_leave_out_is_named(tmp_path):
    with pytest.raises(mcsd.InputError, match="lm_head/w_lora_a"):
        cluster(tmp_path, lora={"module_path": ".*lm_head"})


def test_qwix_refuses_our_own_model():
    import qwix
    from flax import nnx

    provider = qwix.LoraProvider(module_path=".*", rank=2, alpha=2.0)
    tokens = np.zeros((1, 2), np.int32)
    with pytest.raises(mcsd.InputTypeError, match=r"mcsd\.add_lora"):
        qwix.apply_lora_to_model(
            tiny.model(), provider, tokens, tokens, None, None, rngs=nnx.Rngs(0)
        )


def test_config_of_another_model_and_a_prompt_that_does_not_fit_are_named(tmp_path):
    with pytest.raises(mcsd.InputError, match="off-policy"):
        cluster(tmp_path / "other", described=CONFIG | {"rope_theta": 500.0})
    made = cluster(tmp_path, max_prompt_length=8)
    with pytest.raises(mcsd.InputError, match="12 tokens; raise max_prompt_length"):
        made.generate(PROMPTS)


def test_log_probabilities_come_before_the_filters(tmp_path):
    assert_rollouts_follow_the_actor(cluster(tmp_path, top_k=3))
