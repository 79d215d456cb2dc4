import os
import shutil

import jax
import pytest

from mcsd_jax.kernels import native


@pytest.fixture(scope="session")
def kernels():
    """Skips only where the kernels are not meant to run. A compiler that fails on them fails the test."""
    if jax.default_backend() != "cpu" or os.environ.get("MCSD_NATIVE") == "0":
        pytest.skip("the native kernels are for a CPU")
    if not shutil.which(os.environ.get("CXX", "c++").split()[0]):
        pytest.skip("needs a C++ compiler")
    assert native.load()


@pytest.fixture(scope="module", params=["native", "xla"])
def jit(request):
    """`jax.jit`, with the native kernels and without."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "native":
            request.getfixturevalue("kernels")
        else:
            patch.setattr(native, "load", lambda: None)
        yield lambda function: jax.jit(lambda *arguments: function(*arguments))  # a new function is lowered anew
