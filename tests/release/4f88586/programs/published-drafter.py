import mcsd_jax as mcsd

pipe = mcsd.Pipeline.from_pretrained("Qwen/Qwen3-1.7B", "AngelSlim/Qwen3-1.7B_eagle3", draft_rope_theta=10000)
# Many drafters were trained with thinking off, and gain far less with it on.
settings = {"chat_template_kwargs": {"enable_thinking": False}, "max_new_tokens": 96}
stream = pipe.stream("A train goes 150 km in 100 minutes. How fast is that in km/h?", temperature=0.7, **settings)
stream.show()
print(f"{stream.answer.tokens_per_call:.2f} tokens per call of the target, with {stream.answer.plan}")
prompts = ["Write a Python function that merges two sorted lists.", "Explain why the sky is blue."]
print(mcsd.compare(pipe, prompts, {"plain": {"tree": "none"}, "tree": {"tree": "auto"}}, temperature=0.7, **settings))
