import mcsd_jax as mcsd

pipe = mcsd.Pipeline.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")
nights = {"type": "integer", "minimum": 1, "maximum": 14}
booking = {"type": "object", "properties": {"nights": nights}, "required": ["nights"], "additionalProperties": False}

print(pipe.generate("I will stay for a week. Give the nights as JSON.", schema=booking).text)
print(pipe.generate("Is the sky blue?", choices=["yes", "no"]).text)
