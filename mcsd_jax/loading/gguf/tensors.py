"""A GGUF file's tensors under `transformers`' names, with what llama.cpp's converter did to them undone."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.loading.gguf.file import GGUF, Stored
from mcsd_jax.loading.gguf.rope import DIVISORS
from mcsd_jax.loading.tensors import Index, Tensor, by_expert
from mcsd_jax.models.families import FAMILIES, describe
from mcsd_jax.models.layout import layout
from mcsd_jax.models.stored_names import OUTPUT_LAYER

_NAME = re.compile(r"(blk\.(?P<layer>\d+)\.)?(?P<module>.*?)(?P<parameter>\.weight|\.bias|)", re.DOTALL)
# For each of llama.cpp's modules, one of ours that lies in the same tensor of `transformers`.
_MODULES = {
    "token_embd": "embedding",
    "position_embd": "position_embedding",
    "output_norm": "final_norm",
    "attn_norm": "attention_norm",
    "attn_qkv": "query",
    "attn_q": "query",
    "attn_k": "key",
    "attn_v": "value",
    "attn_q_norm": "query_norm",
    "attn_k_norm": "key_norm",
    "attn_output": "out",
    "post_attention_norm": "attention_output_norm",
    "ffn_norm": "ff_norm",
    "post_ffw_norm": "ff_output_norm",
    **{f"ffn_{name}{shared}": name for name in ("gate", "up", "down") for shared in ("", "_shexp")},
    "ffn_gate_inp": "router",
    "ffn_gate_inp_shexp": "shared_router",
    "ffn_gate_up_exps": "expert_gate",
    # Those of Gemma 4.
    "per_layer_token_embd": "by_layer.embedding",
    "per_layer_model_proj": "by_layer.projection",
    "per_layer_proj_norm": "by_layer.norm",
    "inp_gate": "own_gate",
    "proj": "own_out",
    "post_norm": "own_norm",
    "layer_output_scale": "stream_scale",
    "ffn_gate_inp.scale": "router_scale",
    "ffn_down_exps.scale": "expert_scale",
    "ffn_gate_inp.per_expert_scale": "expert_scale",  # This is Ollama's name.
    "post_ffw_norm_1": "dense_output_norm",
    "pre_ffw_norm_2": "expert_norm",
    "post_ffw_norm_2": "expert_output_norm",
}
_QWEN3_5 = {
    "attn_qkv": "delta_query",
    "attn_gate": "delta_gate",
    "ssm_alpha": "delta_decay",
    "ssm_beta": "delta_strength",
    "ssm_conv1d": "query_taps",
    "ssm_a": "decay_log_scale",
    "ssm_dt": "decay_bias",
    "ssm_norm": "delta_norm",
    "ssm_out": "delta_out",
    "post_attention_norm": "ff_norm",
}
# `transformers` has no ".weight" or ".bias" after these, or has it in the family's name for them.
_BARE = ("expert_gate", "stream_scale", "query_taps", "decay_bias", "delta_norm")
_NORMS_PLUS_1 = ("gemma2", "gemma3", "qwen35", "qwen35moe")
# llama.cpp lets a file leave out any of these tensors, which then has this value.
_OPTIONAL = {"_proj.bias": 0.0, ".layer_scalar": 1.0}


@dataclasses.dataclass(frozen=True)
class _View:
    """Some rows of a stored tensor, in the order of `transformers`.

    Attributes:
        rows: the file's row for each of ours. A vector's items count as its rows.
        columns: the input that each of the file's columns multiplies.
    """

    stored: Stored
    rows: np.ndarray
    columns: np.ndarray | None = None

    def tensor(self) -> Tensor:
        shape, decode = list(self.stored.shape), self.stored.type.decode
        shape[self._axis] = len(self.rows)
        if isinstance(decode, str):
            return Tensor(tuple(shape), decode, self._floats)
        if len(shape) > 1:
            return Tensor.quantized(tuple(shape), self._quantized)
        return Tensor(
            tuple(shape),
            "float32",
            lambda index: np.asarray(self._quantized((), slice(None)).floats())[0, self.rows][index],
        )

    @property
    def _axis(self) -> int:
        return max(len(self.stored.shape) - 2, 0)

    def _floats(self, index: Index) -> np.ndarray:
        array, axis = self.stored.octets().view(str(self.stored.type.decode)), self._axis
        array = array[index[:axis]].take(self.rows[index[axis]], axis)
        array = array if self.columns is None else array[..., self.columns.argsort()]
        return array[(*[slice(None)] * (axis + 1), *index[axis + 1 :])]

    def _quantized(self, matrix: tuple[int, ...], rows: slice) -> Quantized:
        octets, kind = self.stored.octets()[matrix], self.stored.type
        octets = octets[self.rows[rows]] if octets.ndim > 1 else octets[None]
        weight = kind.decode(octets.reshape(len(octets), -1, kind.bytes))  # type: ignore[operator]
        return (
            weight if self.columns is None else dataclasses.replace(weight, order=self.columns[None].astype(np.int32))
        )


def tensors_of(file: GGUF, config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the tensors under `transformers`' names. An unknown one keeps its name, for the loader's error."""
    found: dict[str, Tensor] = {}
    for name, view in _views(file, config).items():
        renamed = _renamed(file, config, name, _restored(file, config, name, view))
        if renamed.keys() & found.keys():
            raise _doubled(file, name)
        found |= renamed
    return _optional_tensors(file, config) | found


def _split_name(name: str) -> tuple[int | None, str, str]:
    """Returns the layer, the module and the parameter: 3, "attn_q" and ".bias" for "blk.3.attn_q.bias"."""
    parts = _NAME.fullmatch(name)
    assert parts is not None
    return None if parts["layer"] is None else int(parts["layer"]), parts["module"], parts["parameter"]


def _doubled(file: GGUF, name: str) -> CheckpointError:
    return CheckpointError(f"{file.path} has {name} and another tensor for the same place, which is not supported")


def _views(file: GGUF, config: Mapping[str, Any]) -> dict[str, _View]:
    """Returns a view of each tensor that the layers read. A fused tensor gives a view for each of its parts."""
    block_count = file.get(f"{file.architecture}.block_count")
    multi_token_head = range(config.get("num_hidden_layers", block_count), block_count)
    views = {}
    for name, stored in file.tensors.items():
        layer, module, _ = _split_name(name)
        if layer in multi_token_head or (name == DIVISORS and "rope_parameters" in config):
            continue
        rows = np.arange(stored.shape[-2:][0])
        for part, own_rows in _unfused(file, config, layer, module, rows).items():
            part_name = name.replace(module, part)
            if part_name in views:
                raise _doubled(file, name)
            views[part_name] = _View(stored, own_rows)
    return views


def _unfused(
    file: GGUF, config: Mapping[str, Any], layer: int | None, module: str, rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the rows of each module that the tensor of `module` holds."""
    if layer is None:
        return {module: rows}
    is_qwen3_5 = file.architecture.startswith("qwen35")
    if is_qwen3_5 and module == "attn_qkv_gate":
        size = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        return {"attn_qkv": rows[:-size], "attn_gate": rows[-size:]}
    if is_qwen3_5 and module == "ssm_beta_alpha":
        size = config["linear_num_value_heads"]
        return {"ssm_beta": rows[:-size], "ssm_alpha": rows[-size:]}
    # In GPT-2 and in a delta-net, `transformers` keeps the three together too.
    stays_fused = file.architecture == "gpt2" or file.is_recurrent(layer)
    out = file.tensors.get(f"blk.{layer}.attn_output.weight")
    if module == "attn_qkv" and not stays_fused and out is not None:
        # Qwen3.5 has a gate beside each query.
        queries = out.shape[-1] * (2 if is_qwen3_5 else 1)
        keys, values = np.array_split(rows[queries:], 2)
        return {"attn_q": rows[:queries], "attn_k": keys, "attn_v": values}
    return {module: rows}


def _restored(file: GGUF, config: Mapping[str, Any], name: str, view: _View) -> Tensor:
    """Undoes what the converter did to a tensor's values and their order."""
    layer, module, _ = _split_name(name)
    if file.architecture in ("llama", "smollm3") and module in ("attn_q", "attn_k"):
        # llama.cpp rotates neighbouring channels as a pair, and `transformers` rotates those half a head apart.
        view = _regrouped(view, (-1, config["head_dim"] // 2, 2, 1))
    tensor = _as_in_delta_net(view, module, config) if file.architecture.startswith("qwen35") else view.tensor()
    if file.architecture in _NORMS_PLUS_1 and module.endswith("norm") and module != "ssm_norm":
        tensor = tensor.changed(lambda array: array - 1)
    if FAMILIES[config["model_type"]].conv1d and layer is not None and len(tensor.shape) == 2:
        tensor = tensor.transposed()
    return tensor


def _renamed(file: GGUF, config: Mapping[str, Any], name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Returns the tensor under its name in `transformers`. A stack of experts may become a tensor for each."""
    family = FAMILIES[config["model_type"]]
    layer, module, parameter = _split_name(name)
    if (matrix := re.fullmatch(r"ffn_(gate|up|down)_exps", module)) and parameter == ".weight":
        stack = (family.prefix + family.names.get("expert_down", name)).format(layer).removesuffix(".down_proj")
        if f"blk.{layer}.ffn_gate_up_exps.weight" in file.tensors:
            return {f"{stack}.{matrix[1]}_proj": tensor}
        return by_expert(tensor, stack, f"{matrix[1]}_proj")
    modules = _MODULES | _QWEN3_5 if file.architecture.startswith("qwen35") else _MODULES
    ours = modules.get(module, "")
    if ours not in family.names:
        return {OUTPUT_LAYER if name == "output.weight" else name: tensor}
    suffix = "" if ours in _BARE else parameter
    return {family.prefix + family.names[ours].format(layer) + suffix: tensor}


def _optional_tensors(file: GGUF, config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns a tensor that changes nothing for each that the model has a place for, and that a file may lack."""
    if file.architecture == "gpt2":  # llama.cpp requires all of its biases.
        return {}
    pieces = [piece for weight in layout(describe(config)).values() for piece in weight.pieces]
    return {
        piece.name: Tensor(piece.stored_shape, "float32", np.full(piece.stored_shape, value, np.float32).__getitem__)
        for piece in pieces
        for ending, value in _OPTIONAL.items()
        if piece.name.endswith(ending)
    }


def _regrouped(view: _View, sizes: tuple[int, int, int, int], start: int = 0) -> _View:
    """Reorders the rows from `start` on, by reshaping them to `sizes` and exchanging the middle two axes."""
    if (len(view.rows) - start) % abs(np.prod(sizes)) or len(view.rows) <= start:
        return view  # The loader's check of the shapes will name the tensor.
    moved = view.rows[start:].reshape(sizes).swapaxes(1, 2).ravel()
    return dataclasses.replace(view, rows=np.concatenate([view.rows[:start], moved]))


def _as_in_delta_net(view: _View, module: str, config: Mapping[str, Any]) -> Tensor:
    """Groups a delta-net's value heads by key head. The file has the first of every group, then the second, etc."""
    heads, dim = config["linear_num_key_heads"], config["linear_value_head_dim"]
    group = config["linear_num_value_heads"] // heads
    if module in ("attn_qkv", "ssm_conv1d", "attn_gate"):
        view = _regrouped(
            view, (-1, group, heads, dim), 0 if module == "attn_gate" else 2 * heads * config["linear_key_head_dim"]
        )
    elif module in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        view = _regrouped(view, (-1, group, heads, 1))
    elif module == "ssm_out" and group > 1:
        view = dataclasses.replace(
            view, columns=np.arange(heads * group * dim).reshape(heads, group, dim).swapaxes(0, 1).ravel()
        )
    tensor = view.tensor()
    if module == "ssm_a":
        return tensor.changed(lambda array: np.log(-array))
    if module == "ssm_conv1d":
        return tensor.changed(lambda array: array[:, None], (tensor.shape[0], 1, *tensor.shape[1:]))
    if module == "ffn_gate_inp_shexp":
        return tensor.changed(lambda array: array.reshape(1, -1), (1, tensor.shape[-1]))
    return tensor
