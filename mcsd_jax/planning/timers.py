"""Which calls are timed for the cost model. Only a few layers of each model are compiled and run."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
from jaxtyping import PyTree

from mcsd_jax.core.proposal import Drawing
from mcsd_jax.core.sharding import Placement
from mcsd_jax.core.tree import DynamicTree
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.sources.base import Expander
from mcsd_jax.draft.sources.token_model import TokenModel
from mcsd_jax.draft.translated import untranslated
from mcsd_jax.kernels.billing import Billing
from mcsd_jax.kernels.platforms import Platform
from mcsd_jax.kernels.quantized import bytes_of
from mcsd_jax.models.cache.groups import groups
from mcsd_jax.models.protocol import Model, backbone, placement_of, platform_of
from mcsd_jax.models.shrink import bits_of
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.planning.costs import (
    DRAFT,
    SAMPLING,
    SHORT_CAPACITY,
    SHORT_CONTEXT,
    TARGET,
    TIMED_WIDTH,
    CacheSize,
    Timings,
    attention_roles,
    bytes_between,
)
from mcsd_jax.planning.timed_calls import (
    DrafterRounds,
    DrafterTimer,
    ModelCalls,
    ModelTimer,
    Timer,
    attention_timer,
    sampling_timer,
)
from mcsd_jax.system.timing import in_turns

_LEVELS_TIMED = 4
_MAX_LAYERS_TIMED = 6
# Enough layers are timed to hold this many bytes of weights, so that they do not stay in the device's cache.
_BYTES_TIMED = 2**28
_DRAFT_WIDTHS = (2, TIMED_WIDTH)  # A draft's attention is timed for this many tokens in a row.
_ENDLESS = 2**31  # No context is this long.

# `timers[role][tokens]` times one kind of call, such as the target's, on that many tokens.
Timers = dict[str, dict[int, Timer]]


def draft_roles(
    is_model: bool, bits: int | None, vocabulary: int | None = None
) -> tuple[str, str | None]:
    """Returns the names under which the cost model times one level of a draft tree, and the drafter's work per round.

    The second is None for a draft model, which has no such work.
    """
    rounding = f"int{bits} " if bits else ""
    if is_model:
        return f"{rounding}draft" + (f" of {vocabulary} tokens" if vocabulary else ""), None
    return f"{rounding}drafter's level", f"{rounding}drafter's round"


def of_target(target: Model, text: Sequence[int]) -> Timers:
    platform = platform_of(target)
    calls, attention = _of_model(
        target, text, platform, platform.timed_tokens, TARGET, platform.timed_attention
    )
    return {TARGET: calls, **attention, SAMPLING: {1: sampling_timer(target, platform)}}


def of_drafter(
    target: Model,
    drafter: TreeDrafter,
    text: Sequence[int],
    *,
    bits: int | None = None,
    vocabulary: int | None = None,
    drawing: Drawing = Drawing.COUPLED,
) -> Timers:
    """Returns the timers of a drafter, after quantising it to `bits` and cutting it to `vocabulary` tokens.

    Neither changes the cost of attention, so all variants of a drafter share those timings.
    """
    platform = platform_of(target)
    level, per_round = draft_roles(bool(drafter.expander.models), bits, vocabulary)
    if per_round is None:
        # The model is cut to a few layers first, so that only those have to be quantised.
        model, share = few_layers(untranslated(drafter.expander.models[0]))
        [cheap] = TreeDrafter(TokenModel(model)).cheaper(bits, vocabulary).expander.models
        calls, attention = _of_model(
            cheap, text, platform, platform.timed_draft_tokens, DRAFT, _DRAFT_WIDTHS, share
        )
        return {level: calls, **attention}
    timed, attention = _of_expander(
        target, drafter.cheaper(bits, vocabulary).expander, platform, drawing
    )
    return {
        level: {size: timer.level for size, timer in timed.items()},
        per_round: {size: timer.round for size, timer in timed.items()},
        **attention,
    }


def cache_sizes(target: Model, expander: Expander | None) -> dict[str, CacheSize]:
    """Returns the sizes of the KV caches that the target and its drafter attend to, under `TARGET` and `DRAFT`."""
    sizes = {TARGET: _cache_size(target.init_cache, placement_of(target))}
    if expander is not None:
        sizes[DRAFT] = (
            sizes[TARGET]
            if expander.reads_cache
            else _cache_size(expander.init, placement_of(expander))
        )
    return sizes


def can_quantize(drafter: TreeDrafter) -> bool:
    """Returns whether the drafter is a draft model whose weights are floats."""
    models = map(untranslated, drafter.expander.models)
    return any(isinstance(model, Transformer) and bits_of(model.weights) > 8 for model in models)


def run(timers: Timers, repeats: int) -> Timings:
    named = {(role, size): timer for role in timers for size, timer in timers[role].items()}
    seconds = in_turns(named, repeats, warm_ups=1)
    return {role: {size: seconds[role, size] for size in timers[role]} for role in timers}


def few_layers(model: Model) -> tuple[Model, float]:
    """Returns `model` cut down to a few layers for timing, and the share of all layers' weights that those hold.

    It keeps the first layers, so that their inputs and their experts' routing are real. If possible, it keeps enough of
    them to include every kind of layer.
    """
    if not isinstance(model, Transformer):
        return model, 1.0
    layers = model.architecture.layers
    sizes = [bytes_of(each) for each in model.blocks]
    kinds = [
        (layer.mixer.memory(model.architecture, only_window=True), layer.feed_forward)
        for layer in layers[:_MAX_LAYERS_TIMED]
    ]
    for_enough_bytes = _BYTES_TIMED * model.placement.model_ways // sizes[0]
    for_every_kind = 1 + max(map(kinds.index, kinds))
    enough = max(for_enough_bytes, for_every_kind, 2)
    count = min(enough, len(kinds))
    architecture = dataclasses.replace(model.architecture, layers=layers[:count])
    shortened = Transformer(architecture, model.weights, model.source, model.placement)
    return shortened, sum(sizes[:count]) / sum(sizes)


def _of_model(
    model: Model,
    text: Sequence[int],
    platform: Platform,
    sizes: Sequence[int],
    owner: str,
    widths: Sequence[int],
    share: float = 1.0,
) -> tuple[dict[int, Timer], Timers]:
    """Returns two sets of timers for a model: of forward passes, and of attention over a long context.

    The first has one for each token count in `sizes`, and the second for each number of tokens per row in `widths`.
    """
    model, own_share = few_layers(model)
    placement = placement_of(model)
    ways = placement.data_ways
    calls = ModelCalls(model, platform, text)
    longest = min(platform.long_context, model.context_length)

    def call_of(size: int) -> ModelTimer:
        rows, width = _rows_and_width(Billing.of(backbone(model), platform).timed_shape(size))
        body = calls.body(ways * rows, width, ways * size, _capacity(platform, rows, longest))
        return ModelTimer(body, calls.output(ways * rows, width), share * own_share)

    def in_large_cache(width: int, length: int) -> Timer:
        return calls.body(ways, width, ways * width, longest + SHORT_CONTEXT, length)

    timed = {size: call_of(size) for size in sizes}
    baselines = {width: timed[width].baseline for width in widths}
    size = _cache_size(model.init_cache, placement)
    return dict(timed), _of_attention(owner, in_large_cache, baselines, size, longest, platform)


def _of_expander(
    target: Model, expander: Expander, platform: Platform, drawing: Drawing
) -> tuple[dict[int, DrafterTimer], Timers]:
    """Returns two sets of timers for a drafter such as EAGLE: of its rounds, and of attention over a long context.

    The rounds' timers are keyed by the number of nodes that each level of the tree feeds to the drafter.
    """
    placement = placement_of(target)
    longest = min(platform.long_context, target.context_length, expander.context_length or _ENDLESS)
    full_depth = min(expander.most_depth or _LEVELS_TIMED, platform.planned_depth)
    # A one-pass drafter such as DFlash drafts all levels at once on an accelerator, even if every row stops early. A
    # level then has no cost of its own, so only the whole round is timed.
    is_whole = expander.one_pass and not platform.cheap_loops
    depth = full_depth if is_whole else min(full_depth, _LEVELS_TIMED)
    shallow = depth if is_whole else 1

    rounds = DrafterRounds(target, expander, platform, drawing)

    def round_of(size: int, capacity: int, levels: int, length: int = SHORT_CONTEXT) -> Timer:
        rows, width = _rows_and_width(size)
        tree = DynamicTree(size=max(4 * width, depth + 1), depth=depth, beam=width)
        return rounds.timer(tree, placement.data_ways * rows, capacity, levels, length)

    def timer_of(size: int) -> DrafterTimer:
        rows, _ = _rows_and_width(size)
        to_depth = functools.partial(round_of, size, _capacity(platform, rows, longest))
        return DrafterTimer(to_depth, shallow, depth)

    def in_large_cache(width: int, length: int) -> Timer:
        return round_of(width, longest + SHORT_CONTEXT, shallow, length)

    timed = {
        size: timer_of(size)
        for size in platform.timed_draft_tokens
        if size >= TIMED_WIDTH or not is_whole
    }
    baselines = {
        width: timed[width].baseline
        for width in ((TIMED_WIDTH,) if expander.one_pass else _DRAFT_WIDTHS)
    }
    size = cache_sizes(target, expander)[DRAFT]
    return timed, _of_attention(DRAFT, in_large_cache, baselines, size, longest, platform)


def _of_attention(
    owner: str,
    in_large_cache: Callable[[int, int], Timer],
    baselines: Mapping[int, Timer],
    size: CacheSize,
    longest: int,
    platform: Platform,
) -> Timers:
    """Returns the timers of attention over a large KV cache: once when it is full, and once when it is mostly empty.

    Args:
        in_large_cache: given the tokens in a row and the length of its context, returns a timer of a call.
        baselines: for each number of tokens in a row, a timer of the same call with a small cache.
    """

    def at_length(length: int, further_bytes: float) -> dict[int, Timer]:
        if not further_bytes:
            return dict.fromkeys(baselines, lambda: 0.0)
        return {
            width: attention_timer(in_large_cache(width, length), baseline, further_bytes)
            for width, baseline in baselines.items()
        }

    used, unused = attention_roles(owner)
    further_bytes = bytes_between(size, SHORT_CONTEXT, longest)
    return {
        used: at_length(longest, further_bytes),
        unused: at_length(SHORT_CONTEXT, 0 if platform.cheap_loops else further_bytes),
    }


def _capacity(platform: Platform, rows: int, longest: int) -> int:
    """Returns the KV cache's capacity for a timed call with a short context.

    A CPU never reads the empty part of a cache. So there a single row gets a large cache, and one compiled program
    times both the short context and the long one.
    """
    is_shared = platform.cheap_loops and rows == 1 and longest > SHORT_CONTEXT
    return longest + SHORT_CONTEXT if is_shared else SHORT_CAPACITY


def _rows_and_width(tokens: int) -> tuple[int, int]:
    return max(tokens // TIMED_WIDTH, 1), min(tokens, TIMED_WIDTH)


def _cache_size(empty: Callable[[int, int], PyTree], placement: Placement) -> CacheSize:
    with placement.auto_context():
        parts = groups(jax.eval_shape(lambda: empty(1, 1)))
    size: dict[int, float] = {}
    for part in parts:
        # A recurrent state does not grow with the context, so it adds no bytes per position and is left out.
        if position_bytes := part.bytes_per_row(1) - part.bytes_per_row(0):
            window = (part.bytes_per_row(_ENDLESS) - part.bytes_per_row(0)) // position_bytes
            size[window] = size.get(window, 0.0) + position_bytes
    return size
