import mcsd_jax as mcsd

model = mcsd.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")  # yours in its place
mcsd.check_model(model)  # raises, naming the cause, if it disobeys masks or positions or misreads its cache
pipe = mcsd.Pipeline(model, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
