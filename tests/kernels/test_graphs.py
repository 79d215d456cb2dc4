"""A CPU's compiler takes a GPU's options and ignores them, so it can stand in for one here."""

import types

import jax
import jax.numpy as jnp
import pytest

from mcsd_jax.kernels import graphs
from mcsd_jax.kernels.cached_jit import CachedJit
from mcsd_jax.kernels.platforms import update_if

H100 = types.SimpleNamespace(compute_capability="9.0")


def counted(count):
    return jax.lax.fori_loop(0, count, lambda _, x: 2 * x, jnp.int32(1))


def flagged(count):
    return update_if(count > 2, lambda x: 2 * x, counted(count))


@pytest.fixture
def options(monkeypatch):
    """Lists, for each compilation, whether it had the option."""
    seen = []
    compile = jax.stages.Lowered.compile

    def noted(lowered, options=None):
        seen.append(bool(options))
        return compile(lowered, options)

    monkeypatch.setattr(graphs, "_FIRST_JAXLIB", (0,))
    monkeypatch.setattr(jax.stages.Lowered, "compile", noted)
    return seen


@pytest.mark.parametrize(
    ("function", "result", "expected"), [(counted, 8, [True]), (flagged, 16, [True, False])]
)
def test_loops_go_in_a_graph_unless_a_condition_only_reads_a_flag(
    options, function, result, expected
):
    assert graphs.compile_with_loops(jax.jit(function).lower(3), [H100])(3) == result
    assert options == expected


def test_a_mesh_another_gpu_and_a_users_own_flag_get_no_option(options, monkeypatch):
    lowered = jax.jit(counted).lower(3)
    graphs.compile_with_loops(lowered, [H100, H100])
    graphs.compile_with_loops(lowered, [types.SimpleNamespace(compute_capability="8.0")])
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=")
    graphs.compile_with_loops(lowered, [H100])
    assert options == [False] * 3


@pytest.mark.parametrize("graphs_loops", [False, True])
def test_a_kept_program_gets_a_graph_only_if_it_asks(options, graphs_loops, monkeypatch, tmp_path):
    monkeypatch.setenv("MCSD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(graphs.hardware, "is_hopper", lambda _: True)
    assert CachedJit(counted, graphs_loops=graphs_loops)(jnp.int32(3)) == 8
    assert options == [graphs_loops]
