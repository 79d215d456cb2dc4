"""Digests of the sampling settings that JSON cannot hold, which tell whether stored work can be resumed."""

import functools
import hashlib

import jax
import numpy as np

from mcsd_jax.core.processors import Prefix, Processors
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.engine.resolver import Settings
from mcsd_jax.loading.identity import digest
from mcsd_jax.pipeline.job import Job


def processor_identity(sampling: Sampling, vocab_size: int) -> str | None:
    """Identifies a processor by the program that it traces to, and by its arrays.

    The program covers the functions that the processor calls and the values that it closes over, which its source
    would not.
    """
    if sampling.processor is None:
        return None
    processors = Processors.of(sampling.processor)
    logits, lengths = jax.ShapeDtypeStruct((1, 1, vocab_size), np.float32), np.ones((1, 1), np.int32)
    prefixes = Prefix(np.zeros((1, 1, 256), np.int32), lengths, lengths)  # type: ignore[arg-type]
    traced = jax.jit(Processors.apply).trace(processors, logits, prefixes)
    arrays = jax.tree.leaves((processors, traced.jaxpr.consts))
    return digest([traced.lower().as_text(), [hashlib.sha256(np.asarray(a).tobytes()).hexdigest() for a in arrays]])


def steering_identity(job: Job) -> str:
    """Identifies what a job's `settings()` leave out: processors, the draft's settings and each prompt's own."""
    vocab_size = job.pipe.planner.target.vocab_size

    @functools.cache
    def identity(settings: Settings) -> str:
        both = settings.sampling, settings.draft_sampling
        return digest([[processor_identity(each, vocab_size), each.as_json(0)] for each in both])

    return digest([identity(task.settings) for task in job.tasks])
