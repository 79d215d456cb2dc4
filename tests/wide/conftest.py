import jax
import pytest


@pytest.fixture(autouse=True)
def with_the_compilers_own_settings():
    assert not jax.config.values["jax_disable_most_optimizations"], "run these with make wide"
