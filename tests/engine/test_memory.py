import types
import weakref

import pytest

import mcsd_jax as mcsd
from mcsd_jax.draft.plain import NoDrafter
from mcsd_jax.engine import memory
from mcsd_jax.engine.batch import Batch
from mcsd_jax.engine.footprint import Counter
from mcsd_jax.engine.prefiller import Prefiller
from mcsd_jax.engine.shapes import capacity_for, capacity_ladder
from mcsd_jax.kernels import hardware
from mcsd_jax.kernels.platforms import ACCELERATOR, CPU, Platform
from mcsd_jax.system import pool
from tests import logged, tiny
from tests.engine.test_engine import finish

pytestmark = pytest.mark.usefixtures("cpu_shapes")

ROW = 2 * 4096 * 2 * 8 * 4  # the caches of both models, with room for 4,096 tokens


@pytest.mark.parametrize(("rows_free", "prefill_rows"), [(100, 8), (16, 4), (8, 1)])
def test_fewer_prompts_are_prefilled_side_by_side_where_memory_is_short(
    pipeline, monkeypatch, rows_free, prefill_rows
):
    monkeypatch.setattr(hardware, "free_memory", lambda device: rows_free * ROW)
    assert (
        memory.prefill_rows_for(pipeline.planner.decoder(mcsd.Plan(tree="1"), 1), 4, 4096, 8)
        == prefill_rows
    )


def test_a_batch_is_refused_if_it_fits_but_the_one_that_it_grows_from_does_not(
    pipeline, monkeypatch
):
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


def test_a_long_text_gets_at_most_a_quarter_more_room_than_it_needs():
    assert capacity_for(32_768, 512, 131_072) == 40_960
    for needed in range(8192, 100_000, 97):
        assert needed <= capacity_for(needed - 16, 16, 131_072) <= 1.25 * needed


@pytest.mark.parametrize(
    ("longest", "ladder"), [(200, [512]), (1000, [512, 1024]), (4000, [512, 1536, 4096])]
)
def test_a_server_has_few_capacities_and_the_largest_is_no_larger_than_it_must_be(longest, ladder):
    assert capacity_ladder(longest, 16, 8192) == ladder


@pytest.mark.parametrize(
    ("lengths", "count"),
    [([50, 8000], 1), ([50, 50], 1), ([8000] * 8, 1), ([50] * 8, 8), ([50] * 5 + [8000], 5)],
)
def test_only_many_short_prompts_are_prefilled_side_by_side(monkeypatch, lengths, count):
    monkeypatch.setattr(Platform, "of", staticmethod(lambda _: ACCELERATOR))
    prefiller = Prefiller(logged.counting(), NoDrafter(), 16)
    assert prefiller.side_by_side(lengths) == count
    assert prefiller.layout(lengths[:count]).prefill_rows == (8 if count > 1 else 1)


@pytest.fixture
def counting():
    return mcsd.Pipeline(logged.counting(), logged.counting(name="draft"), tiny.tokenizer())


def test_no_more_prefilled_prompts_wait_than_the_prefill_has_lanes(counting, monkeypatch):
    engine = mcsd.Engine(counting, slots=2, tree="1")
    admit = Batch.admit
    waiting = []

    def counted(*arguments):
        waiting.append(len(engine._admission.ready))
        admit(*arguments)

    monkeypatch.setattr(Batch, "admit", counted)
    for token in range(6):
        engine.add(mcsd.Request([token], max_new_tokens=3))
    engine.step()
    assert engine.waiting == 4
    finish(engine)
    assert waiting == [0] * 6


@pytest.mark.parametrize("has_room", [True, False])
def test_a_move_frees_the_old_batch_first_and_prefills_again_what_it_cannot_hold(
    counting, monkeypatch, has_room
):
    engine = mcsd.Engine(counting, slots=2, tree="1", prefix_cache=False)
    engine.runs_ahead = True
    short = engine.add(mcsd.Request([0], max_new_tokens=100))
    engine.step()
    long = engine.add(mcsd.Request([1] * 600, max_new_tokens=2))
    old = weakref.ref(engine._batch)
    empty = Batch.empty
    were_alive = []
    monkeypatch.setattr(
        Batch,
        "empty",
        lambda *given, **options: were_alive.append(old()) or empty(*given, **options),
    )
    monkeypatch.setattr(hardware, "free_memory", lambda device: 2**30 * has_room)
    queue = engine._queue
    queued = []
    monkeypatch.setattr(
        engine, "_queue", lambda generation: queued.append(generation.id) or queue(generation)
    )
    answers = finish(engine)
    assert (answers[short].tokens, answers[long].tokens) == (list(range(1, 101)), [2, 3])
    assert were_alive == [None]
    assert queued == ([] if has_room else [short])


def test_a_large_tree_gets_fewer_slots_unless_they_were_named(counting, monkeypatch):
    settings = {"tree": "dynamic:size=256,depth=8,beam=16,children=8", "max_new_tokens": 2}
    usual = counting.prepare([[0]] * 4, **settings)
    counter = Counter.of(counting.planner.decoder(usual.plan, 1), CPU)
    monkeypatch.setattr(hardware, "free_memory", lambda device: memory._needed(counter, 4, 512) - 1)
    assert (usual.batch_size, counting.prepare([[0]] * 4, **settings).batch_size) == (4, 2)
    with pytest.raises(mcsd.InputError, match="GB free"):
        counting.prepare([[0]] * 4, batch_size=4, **settings)


def test_a_step_that_reads_two_rounds_gives_each_request_one_update(counting):
    engine = mcsd.Engine(counting, slots=2, tree="1", prefix_cache=False)
    engine.runs_ahead = True
    engine.add(mcsd.Request([0], max_new_tokens=100))
    engine.step()
    # The batch has to move, which reads the round ahead.
    engine.add(mcsd.Request([1] * 600, max_new_tokens=2))
    while engine.busy:
        ids = [update.id for update in engine.step()]
        assert len(ids) == len(set(ids))


def test_an_engine_takes_fewer_slots_for_a_long_request_unless_they_were_named(
    counting, monkeypatch
):
    chosen, named = (mcsd.Engine(counting, slots=slots, tree="1") for slots in (None, 4))
    needed = memory._needed(named._counter, 4, 4096)
    monkeypatch.setattr(hardware, "free_memory", lambda device: needed - 1)
    request = mcsd.Request([0], max_new_tokens=4000)
    with pytest.raises(mcsd.InputError, match="GB free"):
        named.add(request)
    assert chosen.slots == 4
    chosen.add(request)
    assert chosen.slots < 4
