"""Predicts a GPU's time for one round, from the HLO that XLA compiled for that GPU.

A kernel's time is the largest of three: its bytes divided by the memory bandwidth, its arithmetic divided by the
peak rate, and the cost of a launch. The counts are exact for the compiled module. The time is only a prediction,
which ignores autotuning, caches and occupancy.
"""

import collections
import dataclasses
import re
from collections.abc import Iterable
from typing import NamedTuple

from mcsd_jax.core.filters import FILTER_SCOPE
from mcsd_jax.lab.bench.hlo import Launch, Module, arrays

# The next four constants are assumptions. They have not been calibrated on a real device.
_SHARE_OF_BANDWIDTH = 0.85
_SHARE_OF_PEAK = 0.65
_LAUNCH_SECONDS = 2e-6
_WAIT_SECONDS = 20e-6

_HELPERS = re.compile(r"core/arrays|kernels/(platforms|dispatch)")
_VOCABULARY = "passes over the vocabulary"
_PARTS = {
    "matrix products": r"kernels/(products|fused|hopper|grouped|quantized)",
    "attention": r"kernels/attention|cache/attend",
    "cache": r"models/cache|kernels/kv_cache",
    "norms, rotary, activations": r"kernels/(norm|swiglu)|models/",
    _VOCABULARY: r"core/(sampling|filters|noise|categorical)|kernels/(threshold|top_k)|draft/context",
    "tree building": r"draft/",
    "verification and commit": r"decode/|verify/|core/|engine/",
}


class Gpu(NamedTuple):
    """A GPU, by its maker's data sheet.

    Attributes:
        capability: the compute capability times ten.
        float32_units: the float32 units in each core.
        matmul_flops: the tensor cores' peak in 16 bits, without sparsity.
    """

    name: str
    capability: int
    cores: int
    float32_units: int
    gigahertz: float
    memory_bytes: float
    bytes_per_second: float
    l2_mebibytes: int
    shared_kibibytes: int
    matmul_flops: float


GPUS = {
    "H100": Gpu("NVIDIA H100 80GB HBM3", 90, 132, 128, 1.98, 85e9, 3352e9, 50, 227, 989e12),
    "A100": Gpu("NVIDIA A100-SXM4-40GB", 80, 108, 64, 1.41, 42e9, 1555e9, 40, 163, 312e12),
    "L4": Gpu("NVIDIA L4", 89, 58, 128, 2.04, 24e9, 300e9, 48, 99, 121e12),
    "T4": Gpu("Tesla T4", 75, 40, 64, 1.59, 16e9, 320e9, 4, 64, 65e12),
}


@dataclasses.dataclass(frozen=True)
class Cost:
    """The predicted `seconds` of some kernels, with their exact counts.

    `waits` counts the moments at which the GPU stalls until the host has decided what runs next.
    """

    seconds: float = 0.0
    kernels: int = 0
    bytes_moved: float = 0.0
    waits: int = 0
    collectives: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            *(
                mine + theirs
                for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)
            )
        )


class Prediction(NamedTuple):
    """The predicted cost of a decoding round, broken down in two ways: by part, such as attention, and by the line of
    our source that created each kernel.
    """

    by_part: dict[str, Cost]
    by_line: dict[str, Cost]

    @property
    def total(self) -> Cost:
        return sum(self.by_part.values(), Cost())


def predict_round(
    text: str, gpu: Gpu, *, vocab_size: int, levels: int, filters: bool = False
) -> Prediction:
    """Predicts the cost of one round from the HLO `text` of a decoding program.

    A round is one iteration of the outer loop that computes logits. If there are several such loops, the costliest
    is taken, and if there is none, the whole program.

    Args:
        levels: how often a loop of unknown length inside the round runs.
        filters: whether the branches of top-k and top-p are taken.
    """
    module = Module(text)
    loops = (each for each in module.computations["ENTRY"].values() if each.opcode == "while")

    def launches(name: str) -> list[Launch]:
        return list(module.launches(name, passes=levels, taken=FILTER_SCOPE if filters else None))

    def has_logits(launch: Launch) -> bool:
        return launch.instruction.opcode != "while" and _has_vocabulary_axis(
            vocab_size, [launch.instruction.shape]
        )

    bodies = [launches(module.called(loop, "body")[0]) for loop in loops]
    rounds = [body for body in bodies if any(map(has_logits, body))] or [launches("ENTRY")]
    predictions = (_predicted(module, each, gpu, vocab_size) for each in rounds)
    return max(predictions, key=lambda prediction: prediction.total.seconds)


def _predicted(module: Module, launches: list[Launch], gpu: Gpu, vocab_size: int) -> Prediction:
    prediction = Prediction(collections.defaultdict(Cost), collections.defaultdict(Cost))
    for launch in launches:
        frames = (
            each for each in module.frames(launch.instruction) if not _HELPERS.search(each.file)
        )
        lines = (
            f"{each.file.rpartition('mcsd_jax/')[2]}:{each.line} {each.function}" for each in frames
        )
        line = next(lines, re.sub(r"[.\d]", "", launch.instruction.name))
        cost = _cost(module, launch, gpu)
        prediction.by_part[
            _part(launch, line, vocab_size) if cost.kernels else "branches and waits"
        ] += cost
        prediction.by_line[line] += cost
    return prediction


def _cost(module: Module, launch: Launch, gpu: Gpu) -> Cost:
    times, _, instruction = launch
    if instruction.opcode in ("while", "conditional"):
        # A CUDA graph can contain a branch, but not a loop or a branch around a loop. For those, the GPU waits for
        # the host.
        if module.has_loop(instruction):
            return Cost(seconds=times * _WAIT_SECONDS, waits=times)
        return Cost(seconds=times * 2 * _LAUNCH_SECONDS)
    counts = module.counts(launch)
    moved = counts.bytes_read + counts.bytes_written
    moving = moved / gpu.bytes_per_second / _SHARE_OF_BANDWIDTH
    computing = counts.matmul_flops / gpu.matmul_flops / _SHARE_OF_PEAK
    computing += counts.other_flops / (gpu.cores * gpu.float32_units * gpu.gigahertz * 1e9)
    return Cost(
        seconds=times * max(moving, computing, _LAUNCH_SECONDS),
        kernels=times,
        bytes_moved=times * moved,
        collectives=times * instruction.is_collective,
    )


def _part(launch: Launch, line: str, vocab_size: int) -> str:
    """Names the part of a round that a kernel belongs to, from the `line` of source that created it and from its
    shapes.
    """
    part = next((name for name, pattern in _PARTS.items() if re.search(pattern, line)), "other")
    names = launch.instruction.name, *launch.instruction.operands
    is_wide = _has_vocabulary_axis(vocab_size, (launch.computation[name].shape for name in names))
    return _VOCABULARY if is_wide and part != "matrix products" else part


def _has_vocabulary_axis(vocab_size: int, shapes: Iterable[str]) -> bool:
    """Returns whether any of the HLO `shapes` has an axis as long as the vocabulary."""
    return any(vocab_size in sizes for shape in shapes for _, sizes in arrays(shape))
