"""Made-up measurements of an 8B model on three devices, in milliseconds. They follow data sheets, and no timing."""

from mcsd_jax.kernels.billing import Billing
from mcsd_jax.kernels.platforms import ACCELERATOR, CPU
from mcsd_jax.planning.costs import Costs, attention_roles
from mcsd_jax.planning.measure import Measurement

ENDLESS = 2**31
CACHE_SIZES = {"target": {ENDLESS: 131072}, "draft": {ENDLESS: 20480}}


def attention(*, reads_unused, **used):
    """Returns the curves of attention, given for the target and the draft the time of a byte in use."""
    curves = {}
    for owner, curve in used.items():
        unused = curve if reads_unused else dict.fromkeys(curve, 0.0)
        curves |= zip(attention_roles(owner), (curve, unused), strict=True)
    return curves


def with_block_drafter(
    target, draft_round, byte, sampling, *, level=0.0, reads_unused=True, **changes
):
    """Attention reads each byte once, and its scores add as much again for every 8 nodes."""
    curves = {
        "target": target,
        "drafter's round": draft_round,
        "drafter's level": {8: level},
        "sampling": {1: sampling},
    }
    by_width = {width: byte * (1 + width / 8) for width in ACCELERATOR.timed_attention}
    curves |= attention(target=by_width, draft={8: 3 * byte}, reads_unused=reads_unused)
    known = {
        "acceptance": 0.85,
        "is_model": False,
        "one_pass": True,
        "most_depth": 15,
        "cache_sizes": CACHE_SIZES,
    }
    return Measurement(costs=Costs(curves), **known | changes)


def h100(**changes):
    target = {tokens: 6.5 + 0.004 * tokens for tokens in ACCELERATOR.timed_tokens}
    return with_block_drafter(target, {8: 1.5, 128: 2.5}, byte=3.5e-10, sampling=0.004, **changes)


def t4_at_4_bits(**changes):
    """Past 4 tokens, it writes each matrix out as floats."""
    target = {
        tokens: 17 + 3 * tokens if tokens <= 4 else 160 + 0.35 * tokens
        for tokens in ACCELERATOR.timed_tokens
    }
    return with_block_drafter(target, {8: 12, 128: 90}, byte=3.7e-9, sampling=0.04, **changes)


def cpu(**changes):
    target = {tokens: 400 + 130 * max(tokens - 2, 0) for tokens in CPU.timed_tokens}
    changes = {"level": 2.0, "reads_unused": False, "billing": Billing.LIVE_TOKENS} | changes
    return with_block_drafter(target, {8: 200, 16: 400}, byte=2.5e-8, sampling=0.5, **changes)
