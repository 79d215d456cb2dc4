"""Digests of settings that JSON cannot hold, such as a user's own code.

Stored work is resumed only if these match.

A function is identified by the JAX program that it traces to. Unlike its source text, that program also covers the
functions that it calls and the values that it closes over.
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
from mcsd_jax.engine.task import Task
from mcsd_jax.loading.identity import digest
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.models.scoring import hidden_states
from mcsd_jax.pipeline.job import Job
from mcsd_jax.planning.planner import Planner
from mcsd_jax.system.code_digests import code_digest
from mcsd_jax.system.fingerprints import holds_own_code

_TRACED_TOKENS = 2


def processor_identity(sampling: Sampling, vocab_size: int) -> str | None:
    """Returns a digest of the code and the arrays of the logits processor in `sampling`, or None if there is no
    processor.
    """
    if sampling.processor is None:
        return None
    processors = Processors.of(sampling.processor)
    logits = jax.ShapeDtypeStruct((1, 1, vocab_size), np.float32)
    lengths = np.ones((1, 1), np.int32)
    prefixes = Prefix(np.zeros((1, 1, 256), np.int32), lengths, lengths)  # type: ignore[arg-type]
    return _traced_identity(Processors.apply, processors, logits, prefixes, arrays=processors)


def model_code_identity(model: Model) -> str | None:
    """Returns a digest of the code of a user's own model.

    For a built-in model it returns None, since its config already determines what it computes.
    """
    if not holds_own_code(jax.tree.structure(model)):
        return None

    def logits(model: Model, tokens: jax.Array) -> jax.Array:
        return model.logits(hidden_states(model, tokens))

    tokens = np.zeros((1, _TRACED_TOKENS), np.int32)
    return _traced_identity(
        lambda model: placement_of(model).run(logits, model, tokens, batch=1), model
    )


def plan_code_identity(planner: Planner, plan: Plan) -> str | None:
    """Returns a digest of the decoding program, if the plan runs a user's own rule, drafter or model.

    Otherwise returns None.
    """
    decoder = planner.decoder(plan, _TRACED_TOKENS)
    if isinstance(plan.verifier, str) and not holds_own_code(jax.tree.structure(decoder)):
        return None

    def decode(decoder: Decoder, rows: Rows) -> PyTree:
        return decoder.result(decoder.run(rows)[0], 1)

    rows = make_rows(decoder, [[0] * _TRACED_TOKENS], key=jax.random.key(0))
    rows = with_padded_prompts(rows, decoder.target.context_length)
    placement = placement_of(decoder.target)
    # A rule's parameters are arguments of the program, and so are missing from its text. They are hashed
    # separately, as `arrays`.
    return _traced_identity(
        lambda *both: placement.run(decode, *both, batch=1), decoder, rows, arrays=decoder.verifier
    )


def sampling_identity(job: Job) -> str:
    """Returns a digest of the sampling settings that `job.settings()` does not report: logits processors, the draft's
    settings, and settings that differ by prompt.
    """
    vocab_size = job.pipe.planner.target.vocab_size

    def identity(task: Task) -> str:
        both = task.sampling, task.draft_sampling
        return digest([[processor_identity(each, vocab_size), each.as_json(0)] for each in both])

    # Hashing a logits processor means tracing it, so we do that once for each `request`, which tasks with the same
    # settings share.
    distinct = {id(task.request): task for task in job.tasks}
    identities = {key: identity(task) for key, task in distinct.items()}
    return digest([identities[id(task.request)] for task in job.tasks])


def _traced_identity(
    function: Callable[..., PyTree], *arguments: PyTree, arrays: PyTree = None
) -> str:
    """Returns a digest of a function's lowered program, its constants, any Python callbacks in it, and the values of
    the extra `arrays`.
    """
    # JAX caches a function's trace, which goes stale if a helper that it calls is redefined. Wrapping the function
    # in a new `partial` forces a fresh trace.
    traced = jax.jit(functools.partial(function)).trace(*arguments)
    held = jax.tree.leaves((arrays, traced.jaxpr.consts))
    hashes = [hashlib.sha256(np.asarray(array).tobytes()).hexdigest() for array in held]
    return digest(
        [traced.lower().as_text(), [*hashes, *map(code_digest, _callbacks(traced.jaxpr.jaxpr))]]
    )


def _callbacks(jaxpr: core.Jaxpr) -> Iterator[object]:
    """Yields the Python functions that a program calls through `pure_callback` or `io_callback`, at any depth."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("pure_callback", "io_callback"):
            yield equation.params["callback"].callback_func
        for inner in core.jaxprs_in_params(equation.params):
            yield from _callbacks(inner)
