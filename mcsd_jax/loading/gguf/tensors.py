"""A GGUF file's tensors under `transformers`' names, with what llama.cpp's converter did to them undone."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading.gguf.file import GGUF, Stored
from mcsd_jax.loading.tensors import Index, Tensor, by_expert
from mcsd_jax.models.families import FAMILIES
from mcsd_jax.models.stored_names import OUTPUT_LAYER

_NAME = re.compile(r"(blk\.(?P<layer>\d+)\.)?(?P<module>.*?)(?P<parameter>\.weight|\.bias|)")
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
    "post_ffw_norm_1": "dense_output_norm",
    "pre_ffw_norm_2": "expert_norm",
    "post_ffw_norm_2": "expert_output_norm",
}
_QWEN3_5 = {
    "attn_qkv": "delta_query",
    "attn_gate": "delta_gate",
    "ssm_alpha": "delta_decay",
    "ssm_beta": "delta_strength",
}
_QWEN3_5 |= {"ssm_conv1d": "query_taps", "ssm_a": "decay_log_scale", "ssm_dt": "decay_bias", "ssm_norm": "delta_norm"}
_QWEN3_5 |= {"ssm_out": "delta_out", "post_attention_norm": "ff_norm"}
# `transformers` has no ".weight" or ".bias" after these, or has it in the family's name for them.
_BARE = ("expert_gate", "stream_scale", "query_taps", "decay_bias", "delta_norm")
_NORMS_PLUS_1 = ("gemma2", "gemma3", "qwen35", "qwen35moe")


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
    family, is_qwen3_5 = FAMILIES[config["model_type"]], file.architecture.startswith("qwen35")
    found: dict[str, Tensor] = {}
    modules = _MODULES | (_QWEN3_5 if is_qwen3_5 else {})
    for name, view in _views(file, config).items():
        layer, module, parameter = _NAME.fullmatch(name).group("layer", "module", "parameter")  # type: ignore[union-attr]
        if module == "rope_freqs" or (is_qwen3_5 and int(layer or 0) >= config["num_hidden_layers"]):
            continue  # The config holds the rotary factors, and layers past the last are a multi-token head's.
        if file.architecture in ("llama", "smollm3") and module in ("attn_q", "attn_k"):
            # llama.cpp rotates neighbouring channels as a pair, and `transformers` rotates those half a head apart.
            view = _regrouped(view, (-1, config["head_dim"] // 2, 2, 1))
        tensor = _as_in_delta_net(view, module, config) if is_qwen3_5 else view.tensor()
        if file.architecture in _NORMS_PLUS_1 and module.endswith("norm") and module != "ssm_norm":
            tensor = tensor.changed(lambda array: array - 1)
        if family.conv1d and layer is not None and len(tensor.shape) == 2:
            tensor = tensor.transposed()
        if (matrix := re.fullmatch(r"ffn_(gate|up|down)_exps", module)) and parameter == ".weight":
            stack = (family.prefix + family.names.get("expert_down", name)).format(layer).removesuffix(".down_proj")
            is_fused = f"blk.{layer}.ffn_gate_up_exps.weight" in file.tensors
            found |= {f"{stack}.down_proj": tensor} if is_fused else by_expert(tensor, stack, f"{matrix[1]}_proj")
        elif (ours := modules.get(module, "")) in family.names:
            found[family.prefix + family.names[ours].format(layer) + parameter * (ours not in _BARE)] = tensor
        else:
            found[OUTPUT_LAYER if name == "output.weight" else name] = tensor
    return found


def _views(file: GGUF, config: Mapping[str, Any]) -> dict[str, _View]:
    """Returns a view of each tensor, and split the two pairs of a delta-net's matrices that newer files join."""
    views = {name: _View(each, np.arange(each.shape[-2:][0])) for name, each in file.tensors.items()}
    for joined, first, second in (
        ("attn_qkv_gate", "attn_qkv", "attn_gate"),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
    ):
        for name in [name for name in views if f".{joined}." in name and "linear_num_value_heads" in config]:
            view = views.pop(name)
            size = config["linear_num_value_heads"] * (config["linear_value_head_dim"] if second == "attn_gate" else 1)
            for own, rows in ((first, view.rows[:-size]), (second, view.rows[-size:])):
                views[name.replace(joined, own)] = dataclasses.replace(view, rows=rows)
    return views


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
