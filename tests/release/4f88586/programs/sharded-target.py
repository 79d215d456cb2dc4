import jax

jax.config.update("jax_num_cpu_devices", 4)  # before any other use of JAX

import mcsd_jax as mcsd  # noqa: E402

mesh = mcsd.make_mesh(data=2 if jax.device_count() >= 4 else 1)
print(dict(mesh.shape))
target = mcsd.load_model("HuggingFaceTB/SmolLM2-360M-Instruct", mesh=mesh)
draft = mcsd.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", mesh=mesh, replicate=True)

for name, model in [("target", target), ("draft", draft)]:
    arrays = jax.tree.leaves(model)
    share = sum(array.addressable_data(0).nbytes for array in arrays) / sum(array.nbytes for array in arrays)
    print(f"each device holds {share:.0%} of the {name}")
pipe = mcsd.Pipeline(target, draft)
for answer in pipe.generate(["Name three planets.", "What is 12 times 12?"], max_new_tokens=24, tree="2x1"):
    print(repr(answer.text), f"({answer.tokens_per_call:.2f} tokens per call)")
