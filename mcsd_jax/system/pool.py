"""The share of a GPU's memory that JAX takes. JAX reads it once, from the environment, so this imports no JAX."""

import os

FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
SETTINGS = (FRACTION, "XLA_CLIENT_MEM_FRACTION")
# The rest is for the driver, the compiled programs and the libraries' own buffers.
LARGER_FRACTION = "0.92"


def enlarge() -> None:
    """Gives JAX most of each GPU, unless the user has chosen a share. Only a command, which owns its process, may."""
    if not any(name in os.environ for name in SETTINGS):
        os.environ[FRACTION] = LARGER_FRACTION
