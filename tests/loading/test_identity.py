import jax
import jax.numpy as jnp
import pytest

import mcsd_jax as mcsd
from mcsd_jax.loading.identity import require_same_run, weights_digest


def test_digest_sees_a_change_to_any_array_but_not_to_the_dtype(pipeline, folders):
    leaves = jax.tree.leaves(pipeline.target)
    changed = [[leaf + (place == number) for place, leaf in enumerate(leaves)] for number in range(len(leaves))]
    assert len({*map(weights_digest, [leaves, *changed])}) == len(leaves) + 1
    assert weights_digest(mcsd.load_model(folders[0], dtype="bfloat16")) == weights_digest(pipeline.target)


def test_digest_takes_what_a_users_model_may_hold():
    assert weights_digest([jnp.ones(3), 2.0, jax.random.key(0)]) != weights_digest([jnp.ones(3), 3.0])


def test_setting_that_is_no_longer_given_is_a_difference():
    with pytest.raises(ValueError, match=r"stop \(\['x'\] then, None now\)"):
        require_same_run({"settings": {"stop": ["x"]}}, {"settings": {}}, place="here", remedy="begin again")
