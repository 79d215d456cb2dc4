import jax
import jax.numpy as jnp

import mcsd_jax as mcsd

pipe = mcsd.Pipeline.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")
messages = [{"role": "user", "content": "Describe the sea in one short sentence."}]
prompt = jnp.array(pipe.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
@jax.jit
def best_of_four(target, draft, prompt, key, temperature):
    result = mcsd.generate(
        target,
        draft,
        jnp.tile(prompt, (4, 1)),
        key=key,
        max_new_tokens=24,
        tree="2x1",
        sampling=mcsd.Sampling(temperature=temperature, top_p=0.95),
    )
    best = (result.logprobs.sum(-1) / result.lengths).argmax()  # your own reward goes here
    return result.tokens[best], result.lengths[best]
for seed, temperature in enumerate([0.5, 1.0, 1.3]):
    tokens, length = best_of_four(pipe.target, pipe.draft, prompt, jax.random.key(seed), temperature)
    print(temperature, repr(pipe.tokenizer.decode(tokens[:length].tolist(), skip_special_tokens=True)))
