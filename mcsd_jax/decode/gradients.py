"""Decoding has no gradient. Asking for one raises, where JAX would give zeros."""

import dataclasses

import jax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import PyTree

from mcsd_jax.decode.result import Result
from mcsd_jax.system.errors import InputError


def refusing_gradients(result: Result, inputs: PyTree) -> Result:
    """Returns `result`, such that a gradient of its log-probabilities with respect to `inputs` raises.

    A loss that uses only the tokens, or that stops the gradient itself, is not affected.
    """
    traced = [leaf for leaf in jax.tree.leaves(inputs) if isinstance(leaf, jax.core.Tracer)]
    if not traced:
        return result
    scores = {
        name: getattr(result, name) for name in ("logprobs", "sampling_logprobs", "top_logprobs")
    }
    return dataclasses.replace(result, **_identity(scores, traced))


@jax.custom_vjp
def _identity(scores: PyTree, inputs: PyTree) -> PyTree:
    return scores


def _forward(
    scores: PyTree[CustomVJPPrimal], inputs: PyTree[CustomVJPPrimal]
) -> tuple[PyTree, None]:
    return custom_vjp_primal_tree_values(scores), None


def _backward(_: None, cotangents: PyTree) -> tuple[None, None]:
    if not all(isinstance(each, SymbolicZero) for each in jax.tree.leaves(cotangents)):
        raise InputError(
            "the log-probabilities that generate returns have no gradient; differentiate "
            "mcsd.logprobs(model, result.sequences), or put jax.lax.stop_gradient around them if they are constants"
        )
    return None, None


_identity.defvjp(_forward, _backward, symbolic_zeros=True)
