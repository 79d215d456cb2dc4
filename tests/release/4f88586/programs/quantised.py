import mcsd_jax as mcsd

pipe = mcsd.Pipeline.from_pretrained("HuggingFaceTB/SmolLM2-1.7B-Instruct", int8_target=True)
draft = mcsd.quantize(mcsd.load_model("HuggingFaceTB/SmolLM2-135M-Instruct"), bits=4)
