import time

import jax

import mcsd_jax as mcsd

LARGER = False  # @param {type:"boolean"}

names = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
if LARGER and jax.default_backend() != "cpu":
    names = "Qwen/Qwen3-4B", "Qwen/Qwen3-0.6B"
pipe = mcsd.Pipeline.from_pretrained(*names)
prompt = "Write a Python function that checks whether a number is prime."

stream = pipe.stream(prompt, max_new_tokens=96, temperature=0)
stream.show()
print(f"\n{stream.answer.tokens_per_call:.2f} tokens per call of the target")
tokens = [pipe.tokenizer.encode("The best way to learn a new language is")]
greedy = mcsd.Sampling(temperature=0)
result = mcsd.generate(pipe.target, pipe.draft, tokens, max_new_tokens=16, tree="3x2x1", sampling=greedy, trace=True)
mcsd.plot_tree(result, pipe.tokenizer, round=0)
speeds, answers = {}, {}
for tree in ("none", "auto"):
    pipe.generate(prompt, max_new_tokens=1, temperature=0, tree=tree)
    began = time.perf_counter()
    answers[tree] = pipe.generate(prompt, max_new_tokens=96, temperature=0, tree=tree)
    speeds[tree] = len(answers[tree].tokens) / (time.perf_counter() - began)
    print(f"{speeds[tree]:.1f} tokens/s with {answers[tree].plan}")
print(f"speed-up: {speeds['auto'] / speeds['none']:.2f}x; same text: {answers['auto'].text == answers['none'].text}")
