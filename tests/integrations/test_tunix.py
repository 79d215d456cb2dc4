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


def cluster(folder, shape=(1, 1), described=CONFIG, **rollout):
    from tunix.models.llama3 import model, params
    from tunix.rl import rl_cluster
    from tunix.rl.rollout import base_rollout

    from mcsd_jax.integrations.tunix import SpeculativeRollout

    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), ("fsdp", "tp"))
    sizes = model.ModelConfig(2, 264, 16, 32, num_heads=4, head_dim=4, num_kv_heads=2, rope_theta=10**6, norm_eps=1e-5)
    tiny.write_checkpoint(folder, CONFIG, tiny.params(CONFIG))
    actor, reference = (params.create_model_from_safe_tensors(str(folder), sizes, mesh, np.float32) for _ in range(2))
    (tokenizer := tiny.tokenizer()).pad_token = "<start>"
    draft = mcsd.from_params(CONFIG, tiny.params(CONFIG, noise=0.1))
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys((rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT), mesh),
        rollout_engine=functools.partial(SpeculativeRollout, config=described, draft=draft, tree="2x1", slots=2),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.adam(0.02), eval_every_n_steps=9, max_steps=2
        ),
        rollout_config=base_rollout.RolloutConfig(
            **{"max_tokens_to_generate": 8, "max_prompt_length": 16, "return_logprobs": True, **rollout}
        ),
    )
    return rl_cluster.RLCluster(actor=actor, reference=reference, tokenizer=tokenizer, cluster_config=config)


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
    np.testing.assert_allclose(np.concatenate(output.logprobs), theirs[real], atol=1e-3)
    np.testing.assert_allclose(cluster.get_old_per_token_logps(prompts, answers)[real], theirs[real], atol=1e-3)
    assert output.text[0] != output.text[1] and engine.latest.stats.accepted.sum() > 0
    return output


def test_grpo_trains_on_rollouts_that_follow_its_actor(tmp_path):
    from tunix.rl.grpo import grpo_learner

    made = cluster(tmp_path, (2, 2))
    assert assert_rollouts_follow_the_actor(made).text != made.generate(PROMPTS).text, "each call draws anew"
    before = np.array(made.rollout.target.weights["output.weight"])

    def letters(prompts, completions, **_):
        return [float(sum(map(str.isalpha, text))) for text in completions]

    learner = grpo_learner.GRPOLearner(made, grpo_learner.GRPOConfig(num_generations=2, num_iterations=1), letters)
    learner.train([{"prompts": np.array(PROMPTS[::2])}] * 2)
    assert np.abs(made.rollout.target.weights["output.weight"] - before).max() > 0.01
    assert_rollouts_follow_the_actor(made)


def test_config_of_another_model_and_a_prompt_that_does_not_fit_are_named(tmp_path):
    with pytest.raises(mcsd.InputError, match="off-policy"):
        cluster(tmp_path / "other", described=CONFIG | {"rope_theta": 500.0})
    made = cluster(tmp_path, max_prompt_length=8)
    with pytest.raises(mcsd.InputError, match="12 tokens; raise max_prompt_length"):
        made.generate(PROMPTS)


def test_log_probabilities_come_before_the_filters(tmp_path):
    assert_rollouts_follow_the_actor(cluster(tmp_path, top_k=3))
