"""Digests of the sampling settings that JSON cannot hold, which tell whether stored work can be resumed."""

import hashlib

import jax
import numpy as np

from mcsd_jax.core.processors import Prefix, Processors
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.loading.identity import digest
from mcsd_jax.pipeline.job import Job


def processor_identity(sampling: Sampling, vocab_size: int, rows: int = 1) -> str | None:
    """Identifies the processor of `rows` prompts by the program that it traces to, and by its arrays.

    The program covers the functions that the processor calls and the values that it closes over, which its source
    would not.
    """
    if sampling.processor is None:
        return None
    processors = Processors.of(sampling.processor)
    logits, lengths = jax.ShapeDtypeStruct((rows, 1, vocab_size), np.float32), np.ones((rows, 1), np.int32)
    prefixes = Prefix(np.zeros((rows, 1, 256), np.int32), lengths, lengths)  # type: ignore[arg-type]
    traced = jax.jit(Processors.apply).trace(processors, logits, prefixes)
    arrays = jax.tree.leaves((processors, traced.jaxpr.consts))
    return digest([traced.lower().as_text(), [hashlib.sha256(np.asarray(a).tobytes()).hexdigest() for a in arrays]])


def steering_identity(job: Job) -> str:
    """Identifies what a job's `settings()` leave out: processors, the draft's settings and each prompt's own."""
    rows, both = len(job.prompts), (job.sampling, job.draft_sampling)
    processors = [processor_identity(each, job.decoder.target.vocab_size, rows) for each in both]
    numbers = [each.as_json(row) for each in both for row in range(rows)]
    return digest([processors, numbers])
