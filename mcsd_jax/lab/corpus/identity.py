"""Digests of what JSON cannot hold, such as a user's own code, which tell whether stored work can be resumed.

Code is known by the program that it traces to. That covers the functions that it calls and the values that it closes
over, which its source would not.
"""

import functools
import hashlib
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.extend import core
from jaxtyping import PyTree

from mcsd_jax.core.processors import Prefix, Processors
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.decode.arguments import make_rows
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.padding import with_padded_prompts
from mcsd_jax.decode.plan import Plan
from mcsd_jax.decode.state import Rows
from mcsd_jax.engine.resolver import Settings
from mcsd_jax.loading.identity import digest
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.models.scoring import hidden_states
from mcsd_jax.pipeline.job import Job
from mcsd_jax.planning.planner import Planner
from mcsd_jax.system.code_digests import code_digest
from mcsd_jax.system.fingerprints import holds_own_code

_TRACED_TOKENS = 2


def processor_identity(sampling: Sampling, vocab_size: int) -> str | None:
    """Identifies a processor by its code and by its arrays."""
    if sampling.processor is None:
        return None
    processors = Processors.of(sampling.processor)
    logits = jax.ShapeDtypeStruct((1, 1, vocab_size), np.float32)
    lengths = np.ones((1, 1), np.int32)
    prefixes = Prefix(np.zeros((1, 1, 256), np.int32), lengths, lengths)  # type: ignore[arg-type]
    return _traced_identity(Processors.apply, processors, logits, prefixes, arrays=processors)


def model_code_identity(model: Model) -> str | None:
    """Identifies the code of a user's own model. Our own models get None, since their settings say what they do."""
    if not holds_own_code(jax.tree.structure(model)):
        return None

    def logits(model: Model, tokens: jax.Array) -> jax.Array:
        return model.logits(hidden_states(model, tokens))

    tokens = np.zeros((1, _TRACED_TOKENS), np.int32)
    return _traced_identity(
        lambda model: placement_of(model).run(logits, model, tokens, batch=1), model
    )


def plan_code_identity(planner: Planner, plan: Plan) -> str | None:
    """Identifies the code of a user's own rule, drafter or models, or returns None if the plan runs none."""
    decoder = planner.decoder(plan, _TRACED_TOKENS)
    if isinstance(plan.verifier, str) and not holds_own_code(jax.tree.structure(decoder)):
        return None

    def decode(decoder: Decoder, rows: Rows) -> PyTree:
        return decoder.result(decoder.run(rows)[0], 1)

    rows = make_rows(decoder, [[0] * _TRACED_TOKENS], key=jax.random.key(0))
    rows = with_padded_prompts(rows, decoder.target.context_length)
    placement = placement_of(decoder.target)
    # A rule's numbers are arguments of the program, so its text does not show them.
    return _traced_identity(
        lambda *both: placement.run(decode, *both, batch=1), decoder, rows, arrays=decoder.verifier
    )


def steering_identity(job: Job) -> str:
    """Identifies what a job's `settings()` leave out: processors, the draft's settings and each prompt's own."""
    vocab_size = job.pipe.planner.target.vocab_size

    @functools.cache
    def identity(settings: Settings) -> str:
        both = settings.sampling, settings.draft_sampling
        return digest([[processor_identity(each, vocab_size), each.as_json(0)] for each in both])

    return digest([identity(task.settings) for task in job.tasks])


def _traced_identity(
    function: Callable[..., PyTree], *arguments: PyTree, arrays: PyTree = None
) -> str:
    """Identifies a function by its program, its constants, the Python that it calls back, and these `arrays`."""
    # JAX keeps each function's trace, even once a helper of it has been edited. A new wrapper has no trace yet.
    traced = jax.jit(functools.partial(function)).trace(*arguments)
    held = jax.tree.leaves((arrays, traced.jaxpr.consts))
    hashes = [hashlib.sha256(np.asarray(array).tobytes()).hexdigest() for array in held]
    return digest(
        [traced.lower().as_text(), [*hashes, *map(code_digest, _callbacks(traced.jaxpr.jaxpr))]]
    )


def _callbacks(jaxpr: core.Jaxpr) -> Iterator[object]:
    """Yields the Python functions from which a program takes results."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("pure_callback", "io_callback"):
            yield equation.params["callback"].callback_func
        for inner in core.jaxprs_in_params(equation.params):
            yield from _callbacks(inner)
