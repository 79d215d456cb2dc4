"""Parses the HLO text that XLA has compiled for a GPU, and counts each kernel's bytes and arithmetic."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

# Instructions with these opcodes launch no kernel.
_FREE = {
    "parameter",
    "get-tuple-element",
    "tuple",
    "bitcast",
    "constant",
    "opt-barrier",
    "after-all",
}
_FREE |= {"async-done", "copy-done", "fusion-done"}
# Instructions with these opcodes move data, and do no arithmetic.
_MOVES = {"broadcast", "dynamic-update-slice", "scatter", "reshape", "transpose"}
# These opcodes update an array in place, and so write only as many bytes as their update has. The number is the
# update's index among the operands.
_UPDATE_OPERAND = {"scatter": 2, "dynamic-update-slice": 1}
_ANY_CALL = r"calls|body|to_apply|\w+_computations?"
_COLLECTIVE = re.compile(
    "(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?"
)

_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>[\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(,.*)?$")
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
_PACKAGE = "mcsd_jax/"


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def is_collective(self) -> bool:
        return _COLLECTIVE.fullmatch(self.opcode) is not None


Computation = dict[str, Instruction]


class Launch(NamedTuple):
    """An instruction that runs on the device, and how many `times` it does.

    The instruction is a kernel, a loop's test of its condition, or a conditional.
    """

    times: int
    computation: Computation
    instruction: Instruction


class KernelCounts(NamedTuple):
    bytes_read: float
    bytes_written: float
    matmul_flops: int
    other_flops: int


class Frame(NamedTuple):
    file: str
    function: str
    line: int


def arrays(shape: str) -> list[tuple[float, list[int]]]:
    """Returns the bytes per element and the dimensions of each array in a shape, such as `(f32[8,4], pred[])`."""
    found = re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", shape)
    return [
        (int(bits or 8) / 8, [int(size) for size in sizes.split(",") if size])
        for bits, sizes in found
    ]


def bytes_in(shape: str) -> float:
    return sum(each * math.prod(sizes) for each, sizes in arrays(shape))


class Module:
    """A parsed HLO module. XLA has already scheduled it, so each instruction outside a fusion is one kernel."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        self._tables: dict[str, dict[int, str]] = collections.defaultdict(dict)
        table = None
        for line in text.splitlines():
            if header := _HEADER.match(line):
                computation = self.computations["ENTRY" if header["entry"] else header["name"]] = {}
            elif found := _INSTRUCTION.match(line):
                name, shape, opcode, operands, attributes = found.groups("")
                computation[name] = Instruction(
                    name, shape, opcode, re.findall(r"%([\w.\-]+)", operands), attributes
                )
            elif line in _TABLES:
                table = self._tables[line]
            elif table is not None and (row := re.match(r"(\d+) (.*)", line)):
                table[int(row[1])] = row[2].strip('"')

    def called(self, instruction: Instruction, roles: str = _ANY_CALL) -> list[str]:
        """Returns the names of the computations that an instruction calls.

        `roles` is a pattern for the attributes to look in, such as `body` or `condition` for a loop.
        """
        lists = re.findall(rf"\b(?:{roles})=(\{{.*?\}}|\S+)", instruction.attributes)
        return re.findall(r"%([\w.\-]+)", " ".join(lists))

    def has_loop(self, instruction: Instruction) -> bool:
        inner = (
            each for name in self.called(instruction) for each in self.computations[name].values()
        )
        return instruction.opcode == "while" or any(map(self.has_loop, inner))

    def frames(self, instruction: Instruction) -> list[Frame]:
        """Returns the lines of our source code that created an instruction, as a stack with the innermost frame
        first.
        """
        fused = (
            each
            for name in self.called(instruction, "calls")
            for each in reversed(self.computations[name].values())
        )
        found = re.search(
            r"stack_frame_id=(\d+)", " ".join(each.attributes for each in (instruction, *fused))
        )
        frames = []
        frame = int(found[1]) if found else 0
        while frame:
            location, parent = self._numbers("StackFrames", frame)
            file, function, line, *_ = self._numbers("FileLocations", location)
            path = self._tables["FileNames"][file]
            if _PACKAGE in path:
                frames.append(Frame(path, self._tables["FunctionNames"][function], line))
            # XLA prints the id of a frame's parent plus one.
            frame = parent - 1
        return frames

    def launches(
        self, name: str, *, passes: int, taken: str | None, times: int = 1
    ) -> Iterator[Launch]:
        """Yields every instruction that runs on the device during one run of the computation called `name`.

        Args:
            passes: how often a loop of unknown length is taken to run.
            taken: the name of a `jax.named_scope`. A conditional directly inside it is assumed to take its
                longest branch, and any other its shortest.
        """
        computation = self.computations[name]

        def inside(name: str, repeats: int = 1) -> list[Launch]:
            return list(self.launches(name, passes=passes, taken=taken, times=times * repeats))

        for instruction in computation.values():
            if instruction.opcode == "while":
                known = re.search(r'known_trip_count":\{"n":"(\d+)', instruction.attributes)
                if known is None:
                    yield Launch(times * (passes + 1), computation, instruction)
                    yield from inside(self.called(instruction, "condition")[0], passes + 1)
                yield from inside(
                    self.called(instruction, "body")[0], int(known[1]) if known else passes
                )
            elif instruction.opcode in ("conditional", "call", "async-start"):
                if instruction.opcode == "conditional":
                    yield Launch(times, computation, instruction)
                is_taken = taken and f'{taken}/cond"' in instruction.attributes
                choose = max if is_taken else min
                yield from choose(map(inside, self.called(instruction)), key=len)
            elif instruction.opcode not in _FREE:
                yield Launch(times, computation, instruction)

    def counts(self, launch: Launch) -> KernelCounts:
        """Returns what one run of a kernel reads, writes and computes."""
        kernel = launch.instruction
        if kernel.opcode in ("fusion", "fusion-start"):
            computation = self.computations[self.called(kernel, "calls")[0]]
            steps = list(computation.values())
            read = sum(
                _bytes_read(computation, step.name) for step in steps if step.opcode == "parameter"
            )
        else:
            computation = launch.computation
            steps = [kernel]
            read = sum(bytes_in(computation[operand].shape) for operand in kernel.operands)
        matmul_flops = other_flops = 0
        for step in steps:
            elements = math.prod(arrays(step.shape)[0][1]) if arrays(step.shape) else 1
            if contracted := re.search(
                r'lhs_contracting_dim\w*"?[=:][{\[](.*?)[}\]]', step.attributes
            ):
                _, sizes = arrays(computation[step.operands[0]].shape)[0]
                matmul_flops += (
                    2
                    * elements
                    * math.prod(sizes[int(axis)] for axis in re.findall(r"\d+", contracted[1]))
                )
            elif step.opcode not in _FREE | _MOVES:
                other_flops += elements
        # A cuBLAS call returns a tuple whose second array is only scratch memory, so just the first counts as
        # written.
        if "cublas" in kernel.attributes:
            return KernelCounts(
                read, bytes_in(kernel.shape.split(" ")[0]), matmul_flops, other_flops
            )
        return KernelCounts(read, _bytes_written(computation, steps[-1]), matmul_flops, other_flops)

    def _numbers(self, table: str, row: int) -> list[int]:
        return [int(number) for number in re.findall(r"=(\d+)", self._tables[table][row])]


def _bytes_read(fusion: Computation, name: str) -> float:
    """Returns how many bytes a fusion reads of its value called `name`.

    That is less than the whole array if the fusion only slices it, or updates it in place.
    """
    root = next(reversed(fusion.values()))
    whole = bytes_in(fusion[name].shape)
    total = 0.0
    for user in (each for each in fusion.values() if name in each.operands):
        is_first = user.operands[0] == name
        if user.opcode in ("bitcast", "reshape") and user is not root:
            total += _bytes_read(fusion, user.name)
        elif is_first and user.opcode in ("slice", "dynamic-slice", "gather"):
            total += bytes_in(user.shape)
        elif not (is_first and user.opcode in _UPDATE_OPERAND):
            total += whole
    return min(total, whole)


def _bytes_written(computation: Computation, result: Instruction) -> float:
    if result.opcode in ("tuple", "bitcast"):
        return sum(_bytes_written(computation, computation[operand]) for operand in result.operands)
    if result.opcode in _UPDATE_OPERAND:
        return bytes_in(computation[result.operands[_UPDATE_OPERAND[result.opcode]]].shape)
    return bytes_in(result.shape)
