"""Multi-candidate speculative decoding in JAX: the target's exact distribution, sooner."""

import lazy_loader

from mcsd_jax.system import source as _source  # noqa: F401  # It notes the files as they are at this import.

__version__ = "0.3.0"

# The names in `__init__.pyi` are imported on first use, so that `mcsd --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
