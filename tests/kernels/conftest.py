import jax
import pytest

from mcsd_jax.kernels import native


@pytest.fixture(scope="module", params=["native", "xla"])
def jit(request):
    """`jax.jit`, with the native kernels and without."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "native":
            request.getfixturevalue("kernels")
        else:
            patch.setattr(native, "load", lambda: None)
        # A new function is lowered anew.
        yield lambda function: jax.jit(lambda *arguments: function(*arguments))
