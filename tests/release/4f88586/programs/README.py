import mcsd_jax as mcsd

pipe = mcsd.Pipeline.from_pretrained("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")
answer = pipe.generate("Why is the sky blue?", max_new_tokens=128, temperature=0.7, seed=0)
print(answer.text, answer.tokens_per_call)

import jax

result = mcsd.generate(
    pipe.target,
    pipe.draft,
    [pipe.tokenizer.encode("The sky is blue because")],
    key=jax.random.key(0),
    max_new_tokens=32,
    tree="4x2x2",
    sampling=mcsd.Sampling(temperature=0.7, top_p=0.9),
)
result.tokens, result.logprobs, result.finish_reason, result.stats
