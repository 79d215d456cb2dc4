import mcsd_jax as mcsd

pipe = mcsd.Pipeline.from_pretrained("Qwen/Qwen3-4B", "z-lab/Qwen3-4B-DFlash-b16")
answer = pipe.generate("What is 17 x 24?", chat_template_kwargs={"enable_thinking": False})

draft = mcsd.load_drafter("z-lab/Qwen3-4B-DFlash-b16", pipe.target)
result = mcsd.generate(pipe.target, draft, [[1, 2, 3]], tree="dynamic", sampling=mcsd.Sampling(temperature=0))

pipe = mcsd.Pipeline.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct", "suffix")  # or --draft-model suffix
for seed in range(3):
    print(pipe.generate("What is 17 x 24?", temperature=0.7, seed=seed).tokens_per_call)
