"""Checkpoints in each quantised layout, written from the layouts' equations.

A writer takes a matrix's name and shape. It returns its tensors with random codes, and the floats that they stand for.
"""

import functools
import zlib

import ml_dtypes
import numpy as np

from tests import tiny

FLOAT8 = ml_dtypes.float8_e4m3fn
E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab": 40, "layers": 1}
CONFIG = tiny.config(**SIZES)
EXPERTS = tiny.config(**SIZES, model_type="mixtral", num_local_experts=3)


def packed(codes, bits, dtype=np.int32):
    """Each row as one stream of bits, the first code lowest."""
    stream = (
        (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1).astype(np.uint8)
    )
    stream = np.pad(stream, [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % 32)])
    return np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(dtype)


def spread(numbers, shape, block=None):
    numbers = np.float32(numbers).reshape((*np.shape(numbers), 1, 1)[:2])
    rows, columns = block or (shape[0] // len(numbers), shape[1] // numbers.shape[1])
    return numbers.repeat(rows, 0).repeat(columns, 1)[: shape[0], : shape[1]]


def scales_of(random, shape, size, dtype=np.float16):
    return (size * random.uniform(0.5, 1.5, shape)).astype(dtype)


def fp8(random, shape, *, block=None, scales=(), ending="_scale"):
    codes = (50 * random.standard_normal(shape)).astype(FLOAT8)
    own = (
        tuple(-(-size // each) for size, each in zip(shape, block, strict=True))
        if block
        else scales
    )
    scale = scales_of(
        random, tuple(shape[0] if size < 0 else size for size in own), 0.002, np.float32
    )
    unused = {"input_scale": np.ones((), np.float32)}
    return {"weight": codes, f"weight{ending}": scale} | unused, np.float32(codes) * spread(
        scale, shape, block
    )


def fp8_that_divides(random, shape):
    tensors, floats = fp8(random, shape, scales=(-1,), ending="_scale_inv")
    return tensors | {"weight_scale_inv": 1 / tensors["weight_scale_inv"]}, floats


def modelopt_blocks(random, shape):
    tensors, floats = fp8(random, shape, block=(32, 32))
    return tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}, floats


def mxfp8(random, shape):
    codes = (50 * random.standard_normal(shape)).astype(FLOAT8)
    powers = random.integers(-11, -8, (shape[0], shape[1] // 32))
    return {"weight": codes, "weight_scale": np.uint8(powers + 127)}, np.float32(codes) * spread(
        2.0**powers, shape
    )


def integers(random, shape, bits, group, *, symmetric=False, shuffled=False):
    """Codes, scales, zero points, each column's group, and the floats."""
    groups = -(-shape[1] // group)
    group_of = (random.permutation if shuffled else np.arange)(shape[1]) // group
    codes, scales = (
        random.integers(2**bits, size=shape),
        scales_of(random, (shape[0], groups), 0.3 / 2**bits),
    )
    # This keeps an oracle in float16 exact.
    scales = scales.astype(ml_dtypes.float8_e5m2).astype(np.float16)
    zeros = (
        np.full(scales.shape, 2 ** (bits - 1))
        if symmetric
        else random.integers(2**bits, size=scales.shape)
    )
    return (
        codes,
        scales,
        zeros,
        group_of.astype(np.int32),
        np.float32(scales[:, group_of]) * (codes - zeros[:, group_of]),
    )


def gptq(random, shape, *, bits=4, group=32, less=1, **options):
    codes, scales, zeros, group_of, floats = integers(random, shape, bits, group, **options)
    if bits == 3:
        stored_zeros = packed((zeros.T - less) % 2**bits, bits)
    else:  # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next.
        stored_zeros = packed(zeros.T, bits) - packed(np.full_like(zeros.T, less), bits)
    return {
        "qweight": packed(codes, bits).T,
        "qzeros": stored_zeros,
        "scales": scales.T,
        "g_idx": group_of,
    }, floats


def auto_round(random, shape, **options):
    """GPTQ's tensors without `g_idx`. A matrix with 96 inputs has 8 bits, and one group."""
    own = {"bits": 8, "group": 96} if shape[1] == 96 else {}
    tensors, floats = gptq(random, shape, **options | own)
    del tensors["g_idx"]
    return tensors, floats


def awq(random, shape):
    def interleaved(codes):
        return packed(
            codes.T.reshape(codes.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(
                codes.T.shape
            ),
            4,
        )

    codes, scales, zeros, _, floats = integers(random, shape, 4, 32)
    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, floats


def compressed(random, shape, *, bits=4, symmetric=True, shuffled=False):
    codes, scales, zeros, group_of, floats = integers(
        random, shape, bits, 32, symmetric=symmetric, shuffled=shuffled
    )
    tensors = {
        "weight_packed": packed(codes, bits),
        "weight_scale": np.float32(scales),
        "weight_shape": np.array(shape),
    }
    tensors |= {} if symmetric else {"weight_zero_point": packed(zeros.T, bits).T}
    return tensors | ({"weight_g_idx": group_of} if shuffled else {}), floats


def w8a8(random, shape):
    codes, scales, _, _, floats = integers(random, shape, 8, shape[1], symmetric=True)
    return {"weight": np.int8(codes - 128), "weight_scale": np.float32(scales)}, floats


def nvfp4(random, shape, *, modelopt=False):
    codes, scales = (
        random.integers(16, size=shape),
        scales_of(random, (shape[0], shape[1] // 16), 40, FLOAT8),
    )
    whole = np.float32(2.0 ** random.integers(-11, -8))  # which keeps an oracle in bfloat16 exact
    own = {"weight": packed(codes, 4, np.uint8), "weight_scale_2": whole}
    own = (
        own
        if modelopt
        else {"weight_packed": own["weight"], "weight_global_scale": 1 / whole[None]}
    )
    return own | {"weight_scale": scales}, E2M1[codes] * spread(scales, shape) * whole


def mxfp4(random, shape, *, names=("weight_blocks", "weight_scales")):
    codes, powers = (
        random.integers(16, size=shape),
        random.integers(-6, -3, (shape[0], shape[1] // 32)),
    )
    octets = packed(codes, 4, np.uint32 if names[0] == "weight" else np.uint8)
    octets = octets.reshape(*powers.shape, 16) if "blocks" in names[0] else octets
    return dict(zip(names, (octets, np.uint8(powers + 127)), strict=True)), E2M1[codes] * spread(
        2.0**powers, shape
    )


def mlx(random, shape, *, bits=4):
    codes, scales, _, _, _ = integers(random, shape, bits, 32)
    biases = scales_of(random, scales.shape, -0.15)
    tensors = {"weight": packed(codes, bits, np.uint32), "scales": scales, "biases": biases}
    return tensors, codes * spread(scales, shape) + spread(biases, shape)


def _scheme(kind, **weights):
    weights = {
        "num_bits": 4,
        "type": "int",
        "symmetric": True,
        "strategy": "group",
        "group_size": 32,
    } | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    shared = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
    }
    return shared | {"format": f"{kind}-quantized", "config_groups": groups}


def _with(writer, **options):
    return functools.partial(writer, **options)


_BY_ROW = {"num_bits": 8, "strategy": "channel", "group_size": None}
_NVFP4 = {
    "type": "float",
    "strategy": "tensor_group",
    "group_size": 16,
    "scale_dtype": "torch.float8_e4m3fn",
}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
_AUTO_ROUND = {
    "quant_method": "auto-round",
    "bits": 4,
    "group_size": 32,
    "data_type": "int",
    "sym": False,
}
_OWN_BITS = {
    "extra_config": {".*down_proj": {"bits": 8, "group_size": -1}, "lm_head": {"bits": 16}}
}
LAYOUTS = {
    "fp8": (
        _with(fp8, block=(32, 32), ending="_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [32, 32]},
    ),
    "fp8, cut blocks": (
        _with(fp8, block=(48, 48), ending="_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [48, 48]},
    ),
    "fp8, one scale": (fp8, {"quant_method": "fp8"}),
    "fp8, scales that divide": (
        fp8_that_divides,
        {"quant_method": "fp8", "weight_scale_semantics": "inverse"},
    ),
    "compressed fp8": (_with(fp8, scales=(-1, 1)), _scheme("float", type="float", **_BY_ROW)),
    "compressed w4a16": (compressed, _scheme("pack")),
    "compressed w4a16, zero points": (
        _with(compressed, symmetric=False),
        _scheme("pack", symmetric=False),
    ),
    "compressed w4a16, shuffled": (
        _with(compressed, shuffled=True),
        _scheme("pack", actorder="group"),
    ),
    "compressed w8a16": (_with(compressed, bits=8), _scheme("pack", num_bits=8)),
    "compressed w8a8": (w8a8, _scheme("int", **_BY_ROW)),
    "compressed nvfp4": (nvfp4, _scheme("nvfp4-pack", **_NVFP4)),
    "compressed mxfp4": (
        _with(mxfp4, names=("weight_packed", "weight_scale")),
        _scheme("mxfp4-pack", type="float", scale_dtype="torch.uint8"),
    ),
    "modelopt nvfp4": (
        _with(nvfp4, modelopt=True),
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ),
    "modelopt fp8": (fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt fp8, blocks": (
        modelopt_blocks,
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
    ),
    "modelopt mxfp8": (mxfp8, {"quant_method": "modelopt", "quant_algo": "MXFP8"}),
    "mxfp4": (mxfp4, {"quant_method": "mxfp4"}),
    "awq": (
        awq,
        {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    ),
    "gptq": (_with(gptq, symmetric=True), _GPTQ | {"sym": True}),
    "gptq, shuffled": (_with(gptq, shuffled=True), _GPTQ | {"desc_act": True}),
    "gptq, 3 bits and a short group": (
        _with(gptq, bits=3, group=64),
        _GPTQ | {"bits": 3, "group_size": 64},
    ),
    "gptq v2, 8 bits": (
        _with(gptq, bits=8, less=0),
        _GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"},
    ),
    "auto-round": (
        _with(auto_round, symmetric=True),
        _AUTO_ROUND | _OWN_BITS | {"packing_format": "auto_round:auto_gptq", "sym": True},
    ),
    "auto-round, zero points": (
        _with(auto_round, less=0),
        _AUTO_ROUND | _OWN_BITS | {"packing_format": "auto_round"},
    ),
    "auto-round as awq": (awq, _AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
    "auto-round mxfp4": (
        _with(mxfp4, names=("weight_packed", "weight_scale")),
        _AUTO_ROUND | {"packing_format": "auto_round:llm_compressor", "data_type": "mx_fp"},
    ),
    **{
        f"mlx, {bits} bits": (_with(mlx, bits=bits), {"bits": bits, "group_size": 32})
        for bits in (3, 4, 6, 8)
    },
    "mlx mxfp4": (
        _with(mxfp4, names=("weight", "scales")),
        {"bits": 4, "group_size": 32, "mode": "mxfp4"},
    ),
}


def contents(layout, config=CONFIG):
    """The config, the tensors, and the floats that they stand for."""
    (writer, settings), floats, tensors = LAYOUTS[layout], tiny.params(config), {}
    is_mlx = layout.startswith("mlx")

    def written(name, shape):
        own, values = writer(np.random.default_rng(zlib.crc32(name.encode())), shape)
        return {
            f"{name}.{ending}": np.array(array, order="C") for ending, array in own.items()
        }, np.float32(values)

    for name, values in list(floats.items()):
        if values.ndim == 3:
            matrices = ("gate_proj", "up_proj") if "gate_up" in name else ("down_proj",)
            stack, shape = (
                name.rpartition(".")[0],
                (values.shape[1] // len(matrices), values.shape[2]),
            )
            experts = [
                [written(f"{stack}.{n}.{each}", shape) for each in matrices]
                for n in range(len(values))
            ]
            floats[name] = np.stack(
                [np.concatenate([values for _, values in own]) for own in experts]
            )
            stored = {
                key: array for own in experts for each, _ in own for key, array in each.items()
            }
            if is_mlx:
                firsts = (key for key in stored if ".experts.0." in key)
                stored = {
                    key.replace("experts.0", "switch_mlp"): np.stack(
                        [
                            stored[key.replace("experts.0", f"experts.{n}")]
                            for n in range(len(values))
                        ]
                    )
                    for key in firsts
                }
            tensors |= stored
        elif name.endswith("proj.weight") or (is_mlx and values.ndim == 2):
            own, floats[name] = written(name.removesuffix(".weight"), values.shape)
            tensors |= own
        else:
            tensors[name] = values
    return config | {"quantization" if is_mlx else "quantization_config": settings}, tensors, floats


def write(folder, layout, config=CONFIG):
    config, tensors, floats = contents(layout, config)
    return tiny.write_checkpoint(folder, config, tensors), floats
