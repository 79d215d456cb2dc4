"""Multi-candidate speculative decoding in JAX: the target's exact distribution, sooner."""

import lazy_loader

__version__ = "0.2.0"

# The names in `__init__.pyi` are imported on first use, so that `mcsd --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
