import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mcsd_jax as mcsd
from docs.examples.linen_model import LinenModel
from docs.examples.nnx_model import NnxModel
from docs.examples.plain_jax_model import PlainModel
from tests import tiny

MAKERS = {
    "plain": lambda: PlainModel.init(jax.random.key(0)),
    "nnx": lambda: NnxModel(nnx.Rngs(0)),
    "linen": lambda: LinenModel.init(jax.random.key(0)),
}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.slow
def test_example_serves_as_target_and_as_draft(kind):
    model, (tokens, lengths) = MAKERS[kind](), tiny.prompts([3, 6], vocab=32)
    mcsd.check_model(model)
    result = mcsd.generate(
        model, model, tokens, lengths=lengths, max_new_tokens=8, tree="2x1x1", sampling=tiny.GREEDY
    )
    np.testing.assert_array_equal(result.tokens, tiny.greedy_reference(model, tokens, lengths, 8))
    assert result.stats.rounds.tolist() == [2, 2]


def test_our_own_transformer_passes_the_check():
    assert mcsd.check_model(tiny.model(placing={"dtype": "bfloat16"})) is None


FAULTS = {
    "mask": lambda positions, mask, cache: (positions, jnp.tril(jnp.ones_like(mask)), cache),
    "positions": lambda positions, mask, cache: (jnp.arange(positions.shape[1])[None], mask, cache),
    "misreads its cache": lambda positions, mask, cache: (positions, mask, None),
    "pending": lambda positions, mask, cache: (
        positions,
        mask,
        cache and dataclasses.replace(cache, pending=None),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_check_names_what_a_model_gets_wrong(fault):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Faulty(PlainModel):
        def __call__(self, tokens, *rest):
            return super().__call__(tokens, *FAULTS[fault](*rest))

    with pytest.raises(ValueError, match=fault):
        mcsd.check_model(Faulty.init(jax.random.key(0)))


def test_check_asks_for_a_pytree():
    class Unregistered(PlainModel):
        pass

    with pytest.raises(TypeError, match="pytree"):
        mcsd.check_model(Unregistered.init(jax.random.key(0)))
