import mcsd_jax as mcsd

mesh = mcsd.make_mesh(data=2, model=4)
target = mcsd.load_model("HuggingFaceTB/SmolLM2-1.7B-Instruct", mesh=mesh)
draft = mcsd.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", mesh=mesh, replicate=True)

import jax

own = jax.make_mesh((2, 2, 2), ("dp", "fsdp", "tp"))
axes = {"data": "dp", "fsdp": "fsdp", "model": "tp"}
model = mcsd.load_model("HuggingFaceTB/SmolLM2-1.7B-Instruct", mesh=own, axes=axes)
