import jax
import pytest


@pytest.fixture(autouse=True)
def eight_devices():
    if jax.device_count() < 8:
        pytest.skip("needs 8 devices; run with JAX_PLATFORMS=cpu to simulate them")
