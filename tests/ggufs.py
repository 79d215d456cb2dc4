"""GGUF files, written by llama.cpp's own package."""

import json
import zipfile
from pathlib import Path

import gguf
import numpy as np

from tests import tiny

TYPES = gguf.GGMLQuantizationType
WIDTH, VOCAB = 256, 264
CONFIG = tiny.config(
    vocab=VOCAB, layers=1, hidden_size=WIDTH, intermediate_size=WIDTH, head_dim=64, context=600
)
_HALVES = {
    "Q4_1": [0, 2],
    "Q5_1": [0, 2],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
}


def blocks(kind, shape, seed=0):
    """Random bytes, with scales of a sensible size."""
    weights, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    random = np.random.default_rng(seed)
    octets = random.integers(256, size=(*shape[:-1], shape[-1] // weights, size), dtype=np.uint8)
    if kind == "MXFP4":
        octets[..., 0] = random.integers(119, 123, size=octets.shape[:-1])
    for at in () if kind == "MXFP4" else _HALVES.get(kind, [0]):
        octets[..., at : at + 2] = (
            random.normal(size=(*octets.shape[:-1], 1)).astype(np.float16).view(np.uint8)
        )
    if kind != "MXFP4":
        spread = gguf.dequantize(octets.reshape(*shape[:-1], -1), TYPES[kind]).std()
        for at in _HALVES.get(kind, [0]):
            octets[..., at : at + 2].view(np.float16)[...] *= 0.1 / spread
    return octets.reshape(*shape[:-1], -1)


def converted(name, folder):
    """The metadata and the tensors of a tiny model that llama.cpp converted. Its own keys begin with a dot."""
    with zipfile.ZipFile(Path(__file__).parent / "fixtures" / "converted_gguf.zip") as archive:
        reader = gguf.GGUFReader(archive.extract(f"{name}.gguf", folder))
    architecture = reader.fields["general.architecture"].contents()
    fields = (field for field in reader.fields.values() if not field.name.startswith("GGUF."))
    metadata = {field.name.removeprefix(architecture): field.contents() for field in fields}
    return metadata, {tensor.name: np.array(tensor.data) for tensor in reader.tensors}


def write(path, metadata, tensors, matrix_type="F32"):
    """Writes what `converted` returns. A key or a tensor whose value is None is left out.

    As in llama.cpp, routers and any matrix that is no whole number of blocks stay in F32.
    """
    architecture = metadata["general.architecture"]
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.get_type(value)
            is_size = kind == gguf.GGUFValueType.INT32 and value >= 0
            name = architecture + key if key.startswith(".") else key
            writer.add_key_value(name, value, gguf.GGUFValueType.UINT32 if is_size else kind)
    for name, values in tensors.items():
        if values is None:
            continue
        is_matrix = values.ndim > 1 and name.endswith(".weight") and "gate_inp" not in name
        if matrix_type != "F32" and is_matrix and values.shape[-1] % 32 == 0:
            writer.add_tensor(
                name, gguf.quantize(values, TYPES[matrix_type]), raw_dtype=TYPES[matrix_type]
            )
        else:
            writer.add_tensor(name, values)
    _finish(writer)
    return path


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_llama(path, kinds=None, usual="Q4_K", metadata=None, without=(), **options):
    """A model with a byte-level tokenizer. Returns its tensors as floats, under `transformers`' names."""
    writer, floats = gguf.GGUFWriter(path, "llama", **options), {}
    sizes = {
        "block_count": 1,
        "context_length": 600,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
    }
    for key, value in (sizes | {"attention.head_count": 4, "attention.head_count_kv": 2}).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    described = json.loads(tiny.tokenizer().backend_tokenizer.to_str())
    tokens = [
        *described["model"]["vocab"],
        "<start>",
        "<end>",
        *(f"[PAD{n}]" for n in range(258, VOCAB)),
    ]
    own = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [1] * 256 + [3] * 2 + [5] * 6,
    }
    given = {f"tokenizer.ggml.{key}": value for key, value in (own | {"eos_token_id": 257}).items()}
    for key, value in (
        given | {"tokenizer.chat_template": tiny.CHAT_TEMPLATE} | (metadata or {})
    ).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for seed, (name, values) in enumerate(tiny.params(CONFIG).items()):
        theirs = names.get_name(name, try_suffixes=[".weight"])
        if (module := theirs.split(".")[-2]) in without:
            continue
        kind = "F32" if values.ndim == 1 else (kinds or {}).get(module, usual)
        stored = (
            gguf.quantize(values, TYPES[kind])
            if "F" in kind[:2]
            else blocks(kind, values.shape, seed)
        )
        writer.add_tensor(theirs, stored, raw_dtype=TYPES[kind])
        floats[name] = gguf.dequantize(stored, TYPES[kind])
        if module in ("attn_q", "attn_k"):
            floats[name] = floats[name].reshape(-1, 32, 2, WIDTH).swapaxes(1, 2).reshape(-1, WIDTH)
    _finish(writer)
    return floats
