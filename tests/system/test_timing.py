import jax
import jax.numpy as jnp
import numpy as np

from mcsd_jax.system.timing import looped, take_turns, time_calls

SYSTEMS = {"lower": str.lower, "upper": str.upper}


def results(**options):
    return "".join(result for _, _, result in take_turns(SYSTEMS, "abcd", **options))


def test_systems_take_turns_on_each_case():
    assert results() == "aAbBcCdD"
    assert results(rotate_every=1) == "aABbcCDd"
    assert results(rotate_every=2) == "aAbBCcDd"


def test_a_resumed_run_goes_on_in_the_same_order():
    assert results(rotate_every=1, skip=3) == results(rotate_every=1)[3:]


def test_the_first_call_of_each_function_is_not_counted():
    calls = []
    seconds = time_calls({"a": lambda: calls.append("a"), "b": lambda: calls.append("b")}, 2)
    assert calls == list("ababab")
    assert [len(each) for each in seconds.values()] == [2, 2]


def test_a_looped_function_gives_its_result_and_none_of_its_work_leaves_the_loop():
    loop = jax.jit(looped(lambda x, weight: jnp.sin(x @ weight)))
    operands = np.ones((2, 3), np.float32), np.ones((3, 3), np.float32)
    np.testing.assert_allclose(loop(3, *operands), np.sin(3), rtol=1e-5)
    assert not loop(0, *operands).any()
    loops, _, entry = loop.lower(3, *operands).compile().as_text().partition("\nENTRY")
    assert " sine(" in loops and "/sin" not in entry
