"""The quick look at a pair on this device that `tree="auto"` is based on, kept on disk."""

import contextlib
import dataclasses
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mcsd_jax import __version__
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.kernels import hardware
from mcsd_jax.loading.identity import digest, weights_digest
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.models.protocol import Model, devices_of, placement_of, platform_of
from mcsd_jax.models.shrink import bits_of, quantize
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.planning.agreement import estimate_acceptance, sample_text
from mcsd_jax.planning.costs import Call, DrafterCalls, few_layers
from mcsd_jax.system.files import write_json
from mcsd_jax.system.folders import cache_folder
from mcsd_jax.system.hosts import agreed, agreed_json
from mcsd_jax.system.notes import say
from mcsd_jax.system.timing import Stopwatch, in_turns

_METHOD = 4  # raised when what is measured, or the code that runs it, changes: older measurements are then not found
_LARGEST_TREE = 64
_SECONDS_FOR_WIDER_TREES = 15.0


@dataclasses.dataclass(frozen=True)
class Measurement:
    """A pair at one batch size.

    Attributes:
        acceptance: the chance that the first candidate is accepted, along a short built-in answer.
        target, draft, int8_draft: seconds per call, by tokens a row. The last is empty if there is no such draft.
        draft_round: what a drafter takes in each round besides its levels, to follow the target or for its one pass.
        most_depth: of a drafter that has a limit.
    """

    batch: int
    acceptance: float
    target: dict[int, float]
    draft: dict[int, float]
    int8_draft: dict[int, float]
    draft_round: float = 0.0
    most_depth: int | None = None


def beam_for(size: int) -> int:
    """The nodes that each draft call feeds, in an automatic tree of this size."""
    return 2 if size <= 16 else 8


def measurement(
    target: Model, draft: Model | TreeDrafter, tokenizer: Tokenizer, batch: int, *, refresh: bool = False
) -> Measurement:
    """From disk if it is there. Every process gets the first one's figures, and so the same plan."""
    path, stored = _path(target, draft, batch), None
    if path is not None and not refresh:
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):  # a damaged file is made again
            stored = dataclasses.asdict(_from_json(json.loads(path.read_bytes())))
    if (stored := agreed_json(stored)) is None:
        stored = agreed_json(dataclasses.asdict(measure(target, draft, tokenizer, batch)))
        if path is not None and jax.process_index() == 0:
            with contextlib.suppress(OSError):
                write_json(path, stored)
    return _from_json(stored)


def measure(target: Model, draft: Model | TreeDrafter, tokenizer: Tokenizer, batch: int) -> Measurement:
    """Times ever wider trees, until they get dear or time runs out."""
    say(f"timing this pair at batch {batch}, to choose a plan")
    watch, acceptance = Stopwatch(), estimate_acceptance(target, draft, tokenizer)
    call = functools.partial(Call, text=sample_text(tokenizer), batch=batch)
    calls: dict[tuple[str, int], Callable[[], float]] = {("target", 1): call(target, width=1)}
    size = max(platform_of(target).free_width * placement_of(target).data_ways // batch, 2)
    while True:
        calls["target", size] = call(target, width=size)
        plain, tree = map(min, in_turns({width: calls["target", width] for width in (1, size)}, 3).values())
        if agreed(2 * size > _LARGEST_TREE or tree > 1.7 * plain or watch.seconds() > _SECONDS_FOR_WIDER_TREES):
            break
        size *= 2
    if size >= 8:  # the step from cheap to dear often lies between two powers of two
        calls["target", 3 * size // 4] = call(target, width=3 * size // 4)
    widths = {beam_for(2), beam_for(size)}
    if isinstance(draft, TreeDrafter):
        for width in widths:
            timed = DrafterCalls(target, draft, batch=batch, width=width)
            calls |= {("draft", width): timed.level, ("round", width): timed.round}
    else:
        cut, share = few_layers(draft)
        drafts = {"draft": cut} | (
            {"int8_draft": quantize(cut)} if isinstance(cut, Transformer) and bits_of(cut.weights) > 8 else {}
        )
        for width in widths:
            calls |= {(name, width): call(each, width=width, share=share) for name, each in drafts.items()}
    seconds: dict[str, Any] = {"target": {}, "draft": {}, "int8_draft": {}, "round": {}}
    for (name, width), times in in_turns(calls, 7).items():
        seconds[name][width] = statistics.median(times)
    fixed = max(seconds.pop("round").values(), default=0.0)
    most_depth = draft.expander.most_depth if isinstance(draft, TreeDrafter) else None
    return Measurement(batch, acceptance, **seconds, draft_round=fixed, most_depth=most_depth)


def _path(target: Model, draft: Any, batch: int) -> Path | None:
    """Named for all that the figures depend on."""
    devices = devices_of(target)
    parts: list[object] = [_METHOD, __version__, jax.__version__, batch]
    parts += [hardware.description(devices), hardware.native_build(devices)]
    parts += [getattr(draft, "layers", None)] * isinstance(draft, TreeDrafter)
    for model in (target, getattr(draft, "expander", draft)):
        shapes = [(np.shape(leaf), str(getattr(leaf, "dtype", None))) for leaf in jax.tree.leaves(model)]
        parts += [shapes, placement_of(model).data_ways, placement_of(model).model_ways, weights_digest(model)]
    folder = cache_folder("measurements")
    return folder and folder / f"{digest(parts)}.json"


def _from_json(stored: dict) -> Measurement:
    fields = Measurement(**stored)
    target, draft, int8_draft = (
        {int(width): float(seconds) for width, seconds in times.items()}
        for times in (fields.target, fields.draft, fields.int8_draft)
    )
    if not (1 in target and len(target) > 1 and beam_for(max(target)) in draft):
        raise ValueError("the measurement is incomplete")
    most_depth = fields.most_depth and int(fields.most_depth)
    return Measurement(
        int(fields.batch), float(fields.acceptance), target, draft, int8_draft, float(fields.draft_round), most_depth
    )
