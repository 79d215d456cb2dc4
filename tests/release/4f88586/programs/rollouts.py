import jax
import jax.numpy as jnp
import optax

import mcsd_jax as mcsd

pipe = mcsd.Pipeline.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")
config, optimizer = pipe.target.source.config, optax.sgd(1e-5)
params = jax.tree.map(lambda array: array.astype(jnp.float32), mcsd.to_params(pipe.target))


@jax.jit
def train_step(params, optimizer_state, draft, prompts, mask, key):
    policy = mcsd.from_params(config, params, dtype="bfloat16")
    result = mcsd.generate(policy, draft, prompts, attention_mask=mask, key=key, samples=4, slots=4, max_new_tokens=64)
    reward = -result.lengths  # for short answers

    def loss(params):
        logprobs = mcsd.logprobs(mcsd.from_params(config, params), result.sequences)
        return -(reward[:, None] * jnp.where(result.answer_mask, logprobs, 0)).mean()

    updates, optimizer_state = optimizer.update(jax.grad(loss)(params), optimizer_state, params)
    return optax.apply_updates(params, updates), optimizer_state, result


prompts = jnp.array([[0, 0, 45, 74], [1, 45, 74, 30]])
params, _, result = train_step(params, optimizer.init(params), pipe.draft, prompts, prompts > 0, jax.random.key(0))

draft = mcsd.refresh_draft(mcsd.from_params(config, params), pipe.draft, result)
pipe.update(target=params, draft=draft)
mcsd.save_model(pipe.target, "policy", format="safetensors")

suffix = mcsd.SuffixDrafter.build(result.sequences, capacity=4096)
params, _, result = train_step(params, optimizer.init(params), suffix, prompts, prompts > 0, jax.random.key(1))
suffix = suffix.extended(result.sequences)  # It has the same shapes, so the next step compiles nothing.
