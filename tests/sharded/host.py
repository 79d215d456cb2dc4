"""The script that every process of `test_hosts` runs."""

import json
import sys

import jax


def main(port, process, target, draft, scratch):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(process),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    import mcsd_jax as mcsd
    from tests.sharded.test_hosts import PROMPTS, SETTINGS, TOKENS

    # This model is split between the hosts.
    across = mcsd.load_model(target, mesh=mcsd.make_mesh(model=4), dtype="float32")
    mcsd.save_model(across, scratch)
    pipeline = mcsd.Pipeline.from_pretrained(
        scratch, draft, mesh=mcsd.make_mesh(data=2, model=2), dtype="float32"
    )
    options = {"key": jax.random.key(0), "max_new_tokens": 8, "tree": "2x1"}
    rows = mcsd.generate(pipeline.target, pipeline.draft, TOKENS, **options).tokens
    leaves = jax.tree.leaves(across)
    report = {
        "share": sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves)
        / sum(leaf.nbytes for leaf in leaves),
        "split_between_hosts": mcsd.generate(across, None, TOKENS, **options)
        .tokens.addressable_data(0)
        .tolist(),
        "own_rows": rows.addressable_data(0).tolist(),
        "answers": [answer.tokens for answer in pipeline.generate(PROMPTS, seed=0, **SETTINGS)],
        "fresh_seed": (automatic := pipeline.prepare(PROMPTS)).seed,
        "automatic": [str(automatic.plan), str(pipeline.planner.measured())],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
