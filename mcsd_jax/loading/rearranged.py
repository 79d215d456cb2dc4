"""Undoes the changes that other libraries make to a model's tensors, so that they are as `transformers` stores them.

Most of these come from the `sanitize` methods of `mlx-lm` and `mlx-vlm`, whose converters save the changed tensors. An
MLX checkpoint that is not quantised says nothing of that in its config, so the tensors' names and shapes decide.
"""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import numpy as np

from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.loading.tensors import QUANTIZED, Index, Tensor, by_expert, stacked
from mcsd_jax.models.families import FAMILIES
from mcsd_jax.models.stored_names import OUTPUT_LAYER

Tensors = dict[str, Tensor]

_MLX_EXPERTS = re.compile(
    r"(?P<layer>.*)\.(switch_mlp|experts\.switch_glu)\.(?P<matrix>\w+)\.weight"
)
_SHIFTED_NORM = re.compile(r".*(layernorm|model\.norm|\.[qk]_norm)\.weight")
_GPT_OSS_GATE = re.compile(r"(?P<experts>.*\.experts)\.(0\.)?gate_proj\.weight")


def as_in_transformers(tensors: Mapping[str, Tensor], family: str) -> Tensors:
    """Returns a text model's tensors with the names, shapes and values that `transformers` has for this family."""
    found = with_mlx_experts(tensors)
    if family in _RESTORERS:
        found = _RESTORERS[family](found)

    # Quantisers store every matrix as `[out, in]`, even in families whose float checkpoints have `[in, out]`.
    marks = []
    if FAMILIES[family].conv1d:
        marks.append(".c_")
    if FAMILIES[family].transposed_experts:
        marks.append(".experts.")
    for name, tensor in found.items():
        if tensor.dtype == QUANTIZED and any(mark in name for mark in marks):
            found[name] = tensor.transposed()
    return found


def with_mlx_experts(tensors: Mapping[str, Tensor]) -> Tensors:
    """Splits each tensor in which MLX stacks all the experts into one tensor per expert, named as in `transformers`."""
    found = dict(tensors)
    for match in filter(None, map(_MLX_EXPERTS.fullmatch, tensors)):
        found |= by_expert(found.pop(match[0]), f"{match['layer']}.experts", match["matrix"])
    return found


def without_zero_biases(
    tensors: Mapping[str, Tensor], needed: Collection[str], origin: str
) -> Tensors:
    """Drops biases that the model has no place for, which AutoGPTQ saves as zeros. Raises if such a bias is not
    zero.
    """

    def is_spare(name: str) -> bool:
        stem = name.removesuffix(".bias")
        is_read = f"{stem}.weight" in needed or (
            ".experts." in stem and f"{stem}.weight" in tensors
        )
        return name.endswith(".bias") and name not in needed and is_read

    for name in filter(is_spare, tensors):
        if tensors[name].whole().any():
            raise CheckpointError(
                f"{origin} has the bias {name!r}, which is not zero and its config has no place for"
            )
    return {name: tensor for name, tensor in tensors.items() if not is_spare(name)}


def mlx_convolutions(tensors: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of delta-net convolutions in MLX's shape, `[channels, taps, 1]`.

    Finding any also tells us that MLX's converter has added 1 to the model's norm weights.
    """
    return [
        name
        for name, tensor in tensors.items()
        if name.endswith(".linear_attn.conv1d.weight")
        and tensor.shape[2:] == (1,)
        and tensor.shape[1] > 1
    ]


def _delta_net(tensors: Tensors) -> Tensors:
    """Undoes MLX's changes to Qwen3.5 and Qwen3-Next: it transposes the convolutions, and adds 1 to the norms."""
    if not (convolutions := mlx_convolutions(tensors)):
        return tensors
    for name in convolutions:
        channels, taps, _ = tensors[name].shape
        tensors[name] = tensors[name].changed(
            lambda array: array.swapaxes(1, 2), (channels, 1, taps)
        )
    for name in filter(_SHIFTED_NORM.fullmatch, list(tensors)):
        tensors[name] = tensors[name].changed(lambda array: array - 1)
    return tensors


def _deepseek(tensors: Tensors) -> Tensors:
    """Joins the two halves of `kv_b_proj`, which MLX keeps apart with a matrix for each head."""
    for name in [name for name in tensors if name.endswith(".embed_q.weight")]:
        attention = name.removesuffix(".embed_q.weight")
        keys = tensors.pop(name)
        values = _taken(tensors, f"{attention}.unembed_out.weight")
        if len(keys.shape) != 3 or values.shape[::2] != keys.shape[:2]:
            raise CheckpointError(
                f"{name} of shape {keys.shape} does not fit its unembed_out of shape {values.shape}"
            )
        tensors[f"{attention}.kv_b_proj.weight"] = _keys_and_values(keys, values)
    return tensors


def _keys_and_values(keys: Tensor, values: Tensor) -> Tensor:
    """Builds `kv_b_proj` from MLX's `keys` `[heads, rank, dim]` and `values` `[heads, dim, rank]`.

    The result has head 0's key rows, then its value rows, then those of head 1, and so on.
    """
    heads, rank, key_dim = keys.shape
    rows_per_head = key_dim + values.shape[1]

    def read(index: Index) -> np.ndarray:
        rows, *columns = index
        # We read only the heads that the requested rows belong to.
        wanted = (slice(rows.start // rows_per_head, -(-rows.stop // rows_per_head)),)
        joined = np.concatenate(
            [keys.read(wanted).swapaxes(1, 2), values.read(wanted)], axis=1
        ).reshape(-1, rank)
        first = rows.start % rows_per_head
        return joined[(slice(first, first + rows.stop - rows.start), *columns)]

    return Tensor((heads * rows_per_head, rank), _shared_dtype(keys, values), read)


def _gpt_oss(tensors: Tensors) -> Tensors:
    """Fuses the experts' gates with their up projections, which MLX and some quantisers store as separate tensors."""
    for match in list(filter(None, map(_GPT_OSS_GATE.fullmatch, tensors))):
        experts = match["experts"]
        gate, up, down = (
            _stack(tensors, experts, f"{role}_proj.weight") for role in ("gate", "up", "down")
        )
        for name, matrices in {
            "gate_up_proj": _alternating(experts, gate, up),
            "down_proj": down,
        }.items():
            tensors[f"{experts}.{name}"] = (
                matrices if matrices.dtype == QUANTIZED else matrices.transposed()
            )
        gate, up, down = (
            _stack(tensors, experts, f"{role}_proj.bias") for role in ("gate", "up", "down")
        )
        tensors[f"{experts}.gate_up_proj_bias"] = _alternating(experts, gate, up)
        tensors[f"{experts}.down_proj_bias"] = down
    return tensors


def _stack(tensors: Tensors, experts: str, ending: str) -> Tensor:
    """Removes the weight or bias named `ending` of every expert from `tensors`, and returns them as one stack.

    The checkpoint may have them stacked already, or have a tensor for each expert.
    """
    if f"{experts}.0.{ending}" not in tensors:
        return _taken(tensors, f"{experts}.{ending}")
    parts: list[Tensor] = []
    while (name := f"{experts}.{len(parts)}.{ending}") in tensors:
        parts.append(tensors.pop(name))
        if parts[-1].shape != parts[0].shape:
            raise CheckpointError(
                f"{name} has shape {parts[-1].shape}, and the first expert's has {parts[0].shape}"
            )
    if ending.endswith(".weight"):
        return stacked([[part] for part in parts])
    biases = np.stack([part.whole() for part in parts])
    return Tensor(biases.shape, parts[0].dtype, biases.__getitem__)


def _alternating(experts: str, gate: Tensor, up: Tensor) -> Tensor:
    """Returns a stack whose even outputs are those of `gate`, and whose odd ones are those of `up`."""
    if gate.shape != up.shape:
        raise CheckpointError(
            f"the gate_proj and up_proj of {experts} have the shapes {gate.shape} and {up.shape}"
        )

    def pairs_around(outputs: slice) -> slice:
        return slice(outputs.start // 2, -(-outputs.stop // 2))

    def merged(halves: Sequence[np.ndarray], outputs: slice, axis: int) -> np.ndarray:
        both = np.stack(halves, axis + 1).reshape(
            *halves[0].shape[:axis], -1, *halves[0].shape[axis + 1 :]
        )
        return both.take(np.arange(outputs.stop - outputs.start) + outputs.start % 2, axis)

    def read(index: Index) -> np.ndarray:
        which, outputs, *inputs = index
        return merged(
            [half.read((which, pairs_around(outputs), *inputs)) for half in (gate, up)],
            outputs,
            axis=1,
        )

    def rows(matrix: tuple[int, ...], outputs: slice) -> Quantized | None:
        first, second = (half.rows(matrix, pairs_around(outputs)) for half in (gate, up))
        if first is None and second is None:
            return None
        if not (first and second and _quantised_alike(first, second)):
            raise CheckpointError(
                f"the gate_proj and up_proj of {experts} are quantised in different ways, which is not supported"
            )
        unordered = (dataclasses.replace(half, order=None) for half in (first, second))
        both = jax.tree.map(lambda *halves: merged(halves, outputs, axis=0), *unordered)
        return dataclasses.replace(both, order=first.order)

    count, height, *width = gate.shape
    return Tensor((count, 2 * height, *width), _shared_dtype(gate, up), read, rows)


def _quantised_alike(first: Quantized, second: Quantized) -> bool:
    """Returns whether two weights' rows can be merged into one `Quantized`, which needs one format and one column
    order.
    """
    if first.order is None or second.order is None:
        return first.kind == second.kind
    return first.kind == second.kind and np.array_equal(first.order, second.order)


def _gpt2(tensors: Tensors) -> Tensors:
    """Undoes MLX's changes to GPT-2: its prefix is `model.`, and it stores the layers' matrices as `[out, in]`."""
    if "model.wte.weight" not in tensors:
        return tensors
    found = {}
    for name, tensor in tensors.items():
        is_turned = ".c_" in name and len(tensor.shape) == 2 and tensor.dtype != QUANTIZED
        found[re.sub(r"^model\.", "transformer.", name)] = (
            tensor.transposed() if is_turned else tensor
        )
    return found


def _gpt_neox(tensors: Tensors) -> Tensors:
    """Undoes MLX's names for GPT-NeoX: every name begins with `model.`, even the output layer's, and the layers are
    `h`.
    """

    def renamed(name: str) -> str:
        if name == "model.embed_out.weight":
            return OUTPUT_LAYER
        return re.sub(r"^model\.", "gpt_neox.", re.sub(r"^model\.h\.", "model.layers.", name))

    return {renamed(name): tensor for name, tensor in tensors.items()}


def _taken(tensors: Tensors, name: str) -> Tensor:
    if name not in tensors:
        raise CheckpointError(f"the tensor {name!r} is missing; is the checkpoint complete?")
    return tensors.pop(name)


def _shared_dtype(first: Tensor, second: Tensor) -> str:
    """Returns the dtype for a tensor that joins these two. If either holds quantised codes without their scales, we
    return the codes' dtype, so that the loader refuses the joined tensor.
    """
    return first.dtype if second.is_weight else second.dtype


_RESTORERS: dict[str, Callable[[Tensors], Tensors]] = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _delta_net),
    "deepseek_v3": _deepseek,
    "gpt_oss": _gpt_oss,
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
}
