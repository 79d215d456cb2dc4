import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mcsd_jax as mcsd

pipe = mcsd.Pipeline.from_pretrained(
    "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16"
)
config, draft = pipe.target.source.config, pipe.draft
params = jax.tree.map(lambda array: array.astype(jnp.float32), mcsd.to_params(pipe.target))

questions = ["Name a river.", "How big is the Moon?", "What is a leap year?", "Who built the pyramids?"]
rows = [pipe.encode(question) for question in questions]
width = max(map(len, rows))
prompts = np.array([[0] * (width - len(row)) + row for row in rows])  # padded on the left
mask = np.array([np.arange(width) >= width - len(row) for row in rows])
spellings = pipe.tokenizer.batch_decode([[token] for token in range(len(pipe.tokenizer))])
has_digit = jnp.array([any(map(str.isdigit, text)) for text in spellings])


def reward(rollouts):
    return jnp.where(rollouts.tokens >= 0, has_digit[rollouts.tokens], 0).sum(1) / rollouts.lengths
GROUP, optimizer = 4, optax.adam(1e-5)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params, optimizer_state, draft, prompts, mask, key):
    policy = mcsd.from_params(config, params, dtype="bfloat16")
    rollouts = mcsd.generate(
        policy, draft, prompts, attention_mask=mask, key=key, samples=GROUP, slots=8, max_new_tokens=32, tree="2x1"
    )
    rewards = reward(rollouts).reshape(-1, GROUP)
    advantages = ((rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)).reshape(-1, 1)

    def loss(params):
        scores = mcsd.logprobs(mcsd.from_params(config, params), rollouts.sequences)
        places = rollouts.answer_mask.argmax(1)[:, None] + jnp.arange(rollouts.tokens.shape[1])
        ratio = jnp.exp(jnp.take_along_axis(scores, places, axis=1) - rollouts.sampling_logprobs)
        gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
        return -jnp.where(rollouts.tokens >= 0, gain, 0).sum() / rollouts.lengths.sum()

    updates, optimizer_state = optimizer.update(jax.grad(loss)(params), optimizer_state)
    return optax.apply_updates(params, updates), optimizer_state, rollouts
optimizer_state = optimizer.init(params)
for step in range(10):
    params, optimizer_state, rollouts = train_step(params, optimizer_state, draft, prompts, mask, jax.random.key(step))
    per_call = rollouts.lengths.sum() / rollouts.stats.rounds.sum()
    print(f"step {step}: reward {reward(rollouts).mean():.3f}, {per_call:.2f} tokens per call")
    if step % 5 == 4:
        draft = mcsd.refresh_draft(mcsd.from_params(config, params, dtype="bfloat16"), draft, rollouts)
suffix = mcsd.SuffixDrafter.build(rollouts.sequences, capacity=4096)
for step in range(10, 13):
    params, optimizer_state, rollouts = train_step(params, optimizer_state, suffix, prompts, mask, jax.random.key(step))
    per_call = rollouts.lengths.sum() / rollouts.stats.rounds.sum()
    print(f"step {step}: reward {reward(rollouts).mean():.3f}, {per_call:.2f} tokens per call")
    suffix = suffix.extended(rollouts.sequences)
pipe.update(target=params, draft=draft)
print(pipe.generate(questions[1], max_new_tokens=32, tree="2x1").text)
mcsd.save_model(pipe.target, "grpo-policy", format="safetensors")
