import types

import jax
import pytest

from mcsd_jax.kernels import graphs

GPU = types.SimpleNamespace(platform="gpu", compute_capability="7.5")


@pytest.fixture(autouse=True)
def recent_jaxlib(monkeypatch):
    monkeypatch.setattr(graphs, "_FIRST_JAXLIB", (0,))


def test_the_compiler_takes_the_option_and_a_loop_gives_the_same_result():
    options = graphs.loop_options([GPU])
    doubled = jax.jit(
        lambda count: jax.lax.fori_loop(0, count, lambda _, x: 2 * x, 1), compiler_options=options
    )
    assert options and [doubled(count) for count in (0, 3, 5)] == [1, 8, 32]


def test_a_mesh_another_makers_gpu_and_a_users_own_flag_get_no_option(monkeypatch):
    other = types.SimpleNamespace(platform="gpu", compute_capability="gfx942")
    assert graphs.loop_options([GPU, GPU]) == graphs.loop_options([other]) == {}
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=")
    assert graphs.loop_options([GPU]) == {}
