"""Reads the text of a module that XLA has compiled for a GPU, and counts the work of its kernels."""

import collections
import linecache
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

# These launch no kernel.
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
_MOVES = {"broadcast", "dynamic-update-slice", "scatter", "reshape", "transpose"}
# These write only that operand, in place.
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
    """An instruction that runs that many `times`: a kernel, a loop's test or a branch."""

    times: int
    computation: Computation
    instruction: Instruction


class Work(NamedTuple):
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
    """A scheduled module, in which each instruction outside a fusion is one kernel."""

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
        """Returns the names of the computations that an instruction calls in these roles."""
        lists = re.findall(rf"\b(?:{roles})=(\{{.*?\}}|\S+)", instruction.attributes)
        return re.findall(r"%([\w.\-]+)", " ".join(lists))

    def has_loop(self, instruction: Instruction) -> bool:
        inner = (
            each for name in self.called(instruction) for each in self.computations[name].values()
        )
        return instruction.opcode == "while" or any(map(self.has_loop, inner))

    def frames(self, instruction: Instruction) -> list[Frame]:
        """Returns the places in the package that made an instruction, the innermost first."""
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
            frame = parent - 1  # The text has a parent's number plus one.
        return frames

    def launches(
        self, name: str, *, passes: int, taken: str | None, times: int = 1
    ) -> Iterator[Launch]:
        """Yields what one run of a computation launches.

        Args:
            passes: how often a loop of unknown length is taken to run.
            taken: a pattern. A branch whose line of source matches it takes its longest side, and others the shortest.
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
                source = "".join(
                    linecache.getline(each.file, each.line) for each in self.frames(instruction)[:1]
                )
                choose = max if taken and re.search(taken, source) else min
                yield from choose(map(inside, self.called(instruction)), key=len)
            elif instruction.opcode not in _FREE:
                yield Launch(times, computation, instruction)

    def work(self, launch: Launch) -> Work:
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
        if "cublas" in kernel.attributes:  # Its second result is only a workspace.
            return Work(read, bytes_in(kernel.shape.split(" ")[0]), matmul_flops, other_flops)
        return Work(read, _bytes_written(computation, steps[-1]), matmul_flops, other_flops)

    def _numbers(self, table: str, row: int) -> list[int]:
        return [int(number) for number in re.findall(r"=(\d+)", self._tables[table][row])]


def _bytes_read(fusion: Computation, name: str) -> float:
    """Returns how much of a value a fusion reads, which is less than all if it is sliced or written in place."""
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
