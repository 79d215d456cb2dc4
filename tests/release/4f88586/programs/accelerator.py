import jax

from mcsd_jax.cli import main

tiny = ["--target-model", "tiny", "--draft-model", "tiny", "--nodes", "4"]
status = main(["accelerator", "--out", "accelerator.json", *(tiny if jax.default_backend() == "cpu" else [])])
assert status == 0
