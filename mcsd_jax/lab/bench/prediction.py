"""Predicts a GPU's time for one round, from the module that XLA compiled for it.

A kernel costs the most of its bytes over the bandwidth, its arithmetic over the peak, and a floor for its launch. The
counts are exact for that module. The time is only a prediction: it knows nothing of autotuning, caches or occupancy.
"""

import collections
import dataclasses
import re
from collections.abc import Iterable
from typing import NamedTuple

from mcsd_jax.lab.bench.hlo import Launch, Module, arrays

# These four are assumptions, which no device has calibrated yet.
_SHARE_OF_BANDWIDTH = 0.85
_SHARE_OF_PEAK = 0.65
_LAUNCH_SECONDS = 2e-6
_WAIT_SECONDS = 20e-6

# This matches the lines of source that branch to top-k and top-p.
FILTER_BRANCHES = r"filtered\.any|used\.any"
_HELPERS = re.compile(r"core/arrays|kernels/(platforms|dispatch)")
_VOCABULARY = "passes over the vocabulary"
_PARTS = {
    "matrix products": r"kernels/(products|grouped|quantized)",
    "attention": r"kernels/attention|cache/attend",
    "cache": r"models/cache|kernels/slots",
    "norms, rotary, activations": r"kernels/norm|models/",
    _VOCABULARY: r"core/(sampling|filters|noise|categorical)|kernels/(threshold|top_k)|draft/context",
    "tree building": r"draft/",
    "verification and commit": r"decode/|verify/|core/|engine/",
}


class Gpu(NamedTuple):
    """A GPU, by its maker's data sheet.

    Attributes:
        capability: the compute capability times ten.
        lanes: the float32 units in each core.
        matmul_flops: the tensor cores' peak in 16 bits, without sparsity.
    """

    name: str
    capability: int
    cores: int
    lanes: int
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
    """Predicted `seconds`, and counts. A wait is a moment at which the device has to ask the host what comes next."""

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
    """The cost of a round, by the part that it belongs to, and by the line of source that made it."""

    by_part: dict[str, Cost]
    by_line: dict[str, Cost]

    @property
    def total(self) -> Cost:
        return sum(self.by_part.values(), Cost())


def predict_round(
    text: str, gpu: Gpu, *, vocab_size: int, levels: int, filters: bool = False
) -> Prediction:
    """Prices one pass of the module's costliest outer loop that computes logits, or the whole module if it has none.

    Args:
        levels: how often a loop of unknown length inside the round runs.
        filters: whether the branches of top-k and top-p are taken.
    """
    module = Module(text)
    loops = (each for each in module.computations["ENTRY"].values() if each.opcode == "while")

    def launches(name: str) -> list[Launch]:
        return list(
            module.launches(name, passes=levels, taken=FILTER_BRANCHES if filters else None)
        )

    def has_logits(launch: Launch) -> bool:
        return launch.instruction.opcode != "while" and _spans(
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
        # A CUDA graph holds a branch, but no loop, nor a branch around one.
        if module.has_loop(instruction):
            return Cost(seconds=times * _WAIT_SECONDS, waits=times)
        return Cost(seconds=times * 2 * _LAUNCH_SECONDS)
    work = module.work(launch)
    moved = work.bytes_read + work.bytes_written
    moving = moved / gpu.bytes_per_second / _SHARE_OF_BANDWIDTH
    computing = work.matmul_flops / gpu.matmul_flops / _SHARE_OF_PEAK
    computing += work.other_flops / (gpu.cores * gpu.lanes * gpu.gigahertz * 1e9)
    return Cost(
        seconds=times * max(moving, computing, _LAUNCH_SECONDS),
        kernels=times,
        bytes_moved=times * moved,
        collectives=times * instruction.is_collective,
    )


def _part(launch: Launch, line: str, vocab_size: int) -> str:
    part = next((name for name, pattern in _PARTS.items() if re.search(pattern, line)), "other")
    names = launch.instruction.name, *launch.instruction.operands
    is_wide = _spans(vocab_size, (launch.computation[name].shape for name in names))
    return _VOCABULARY if is_wide and part != "matrix products" else part


def _spans(vocab_size: int, shapes: Iterable[str]) -> bool:
    return any(vocab_size in sizes for shape in shapes for _, sizes in arrays(shape))
