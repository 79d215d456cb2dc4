"""Undoes what llama.cpp's converter does to the delta-nets of Qwen3.5 and Qwen3-Next, to give Qwen3.5's tensors."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from mcsd_jax.loading.gguf.views import View
from mcsd_jax.loading.tensors import Tensor

Rows = Int[np.ndarray, " rows"]

ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3next")


def unfused(module: str, rows: Rows, config: Mapping[str, Any]) -> dict[str, Rows]:
    """Returns which `rows` belong to each module that is fused into this tensor.

    For a tensor that is not fused, the result is `{module: rows}`.
    """
    heads = config["linear_num_key_heads"]
    value_heads = config["linear_num_value_heads"]
    keys = heads * config["linear_key_head_dim"]
    values = value_heads * config["linear_value_head_dim"]
    if module == "attn_qkv_gate":
        return {"attn_qkv": rows[:-values], "attn_gate": rows[-values:]}
    if module == "ssm_beta_alpha":
        return {"ssm_beta": rows[:-value_heads], "ssm_alpha": rows[-value_heads:]}
    # Qwen3-Next's `ssm_ba` and `ssm_in` are interleaved: all the parts of key head 0, then all those of key head 1, and
    # so on.
    if module == "ssm_ba" and len(rows) == 2 * value_heads:
        beta, alpha = np.split(rows.reshape(heads, -1), 2, axis=1)
        return {"ssm_beta": beta.ravel(), "ssm_alpha": alpha.ravel()}
    if module == "ssm_in" and len(rows) == 2 * (keys + values):
        ends = np.cumsum([keys, keys, values]) // heads
        *convolved, gate = (
            part.ravel() for part in np.split(rows.reshape(heads, -1), ends, axis=1)
        )
        return {"attn_qkv": np.concatenate(convolved), "attn_gate": gate}
    return {module: rows}


def restored(architecture: str, module: str, view: View, config: Mapping[str, Any]) -> Tensor:
    """Returns the tensor of `module` with the order, the shape and the values that `transformers` has."""
    if architecture != "qwen3next":
        view = _by_key_head(module, view, config)
    tensor = view.tensor()
    if module == "ssm_a":
        return tensor.changed(lambda array: np.log(-array))
    if module == "ssm_conv1d":
        return tensor.changed(lambda array: array[:, None], (tensor.shape[0], 1, *tensor.shape[1:]))
    if module == "ffn_gate_inp_shexp":
        return tensor.changed(lambda array: array.reshape(1, -1), (1, tensor.shape[-1]))
    return tensor


def _by_key_head(module: str, view: View, config: Mapping[str, Any]) -> View:
    """Reorders value heads so that those of one key head are adjacent, as in `transformers`.

    Qwen3.5's GGUF file has the first value head of every key head, then the second of every key head, and so on.
    """
    heads = config["linear_num_key_heads"]
    group = config["linear_num_value_heads"] // heads
    dim = config["linear_value_head_dim"]
    if module in ("attn_qkv", "ssm_conv1d"):
        return view.regrouped(
            (-1, group, heads, dim), start=2 * heads * config["linear_key_head_dim"]
        )
    if module == "attn_gate":
        return view.regrouped((-1, group, heads, dim))
    if module in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return view.regrouped((-1, group, heads, 1))
    if module == "ssm_out" and group > 1:
        columns = np.arange(heads * group * dim).reshape(heads, group, dim).swapaxes(0, 1).ravel()
        return dataclasses.replace(view, columns=columns)
    return view
