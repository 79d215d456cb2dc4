import mcsd_jax as mcsd

pipe = mcsd.Pipeline.from_pretrained("HuggingFaceTB/SmolLM2-1.7B-Instruct", int8_target=True)
