"""The fraction of a GPU's memory that JAX preallocates. It must be set before JAX starts, so this module imports no
JAX.
"""

import os

FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
SETTINGS = (FRACTION, "XLA_CLIENT_MEM_FRACTION")
# We leave 8% for the driver, the compiled programs and the CUDA libraries' own buffers.
LARGER_FRACTION = "0.92"


def enlarge() -> None:
    """Lets JAX take 92% of each GPU's memory, unless the user has set a fraction.

    Only our command-line tools call this. Importing the package as a library leaves JAX's default alone.
    """
    if not any(name in os.environ for name in SETTINGS):
        os.environ[FRACTION] = LARGER_FRACTION
