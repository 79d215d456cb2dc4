import types

import pytest

import mcsd_jax as mcsd
from mcsd_jax.engine import memory
from mcsd_jax.kernels import hardware
from mcsd_jax.system import pool

ROW = 2 * 4096 * 2 * 8 * 4  # the caches of both models, with room for 4,096 tokens


@pytest.mark.parametrize(("rows_free", "lanes"), [(100, 8), (16, 4), (8, 1)])
def test_fewer_prompts_are_prefilled_side_by_side_where_memory_is_short(pipeline, monkeypatch, rows_free, lanes):
    monkeypatch.setattr(hardware, "free_memory", lambda device: rows_free * ROW)
    assert memory.lanes_for(pipeline.planner.decoder(mcsd.Plan(tree="1"), 1), 4, 4096, 8) == lanes


def test_a_batch_is_refused_if_it_fits_but_the_one_that_it_grows_from_does_not(pipeline, monkeypatch):
    decoder = pipeline.planner.decoder(mcsd.Plan(tree="1"), 1)
    monkeypatch.setattr(hardware, "free_memory", lambda device: 27 * ROW)
    memory.check_fits(decoder, 16, 4096)
    monkeypatch.setattr(hardware, "free_memory", lambda device: 20 * ROW)
    with pytest.raises(mcsd.InputError, match="GB free"):
        memory.check_fits(decoder, 16, 4096)


def test_an_error_names_jaxs_pool_until_a_command_or_the_user_has_sized_it(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    gpu = types.SimpleNamespace(platform="gpu")
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION=0.92" in hardware.pool_advice(gpu)
    pool.enlarge()
    assert hardware.pool_advice(gpu) == ""
    monkeypatch.setattr("os.environ", chosen := {"XLA_CLIENT_MEM_FRACTION": "0.5"})
    pool.enlarge()
    assert chosen == {"XLA_CLIENT_MEM_FRACTION": "0.5"}
