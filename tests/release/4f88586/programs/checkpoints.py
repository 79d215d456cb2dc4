import mcsd_jax as mcsd

model = mcsd.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")  # or a folder; also dtype=, revision=, mesh=
mcsd.save_model(model, "smollm2-135m")
pipe = mcsd.Pipeline.from_pretrained("smollm2-135m")
