from mcsd_jax.system.timing import take_turns, time_calls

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
