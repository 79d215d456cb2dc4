import dataclasses
import re
import struct
import zipfile

import gguf
import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mcsd_jax as mcsd
from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading.gguf.blocks import TYPES
from mcsd_jax.loading.gguf.finding import find_gguf
from mcsd_jax.models.families import describe
from tests import ggufs, tiny
from tests.fixtures import make_gguf_fixtures as converted

MIXED = {
    "attn_v": "Q6_K",
    "ffn_down": "Q5_0",
    "token_embd": "IQ4_XS",
    "ffn_up": "F16",
    "output": "Q8_0",
}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny-Q4_K_M.gguf"
    return path, ggufs.write_llama(path, MIXED)


@pytest.mark.parametrize("kind", [each.name for each in TYPES.values()])
def test_every_type_holds_the_weights_that_llama_cpp_reads(kind, tmp_path):
    floats = ggufs.write_llama(tmp_path / "model.gguf", usual=kind)
    model = mcsd.load_model(tmp_path / "model.gguf", dtype="float32")
    tiny.assert_stands_for(model, floats)
    if "F" not in kind[:2]:
        weight, (weights, size) = (
            model.weights["blocks.0.gate_up.weight"],
            gguf.GGML_QUANT_SIZES[ggufs.TYPES[kind]],
        )
        most = 9 if weight.coding.bits > 4 else max(5.2, 8 * size / weights)
        assert 8 * weight.nbytes / np.prod(weight.shape) <= most


@pytest.mark.parametrize("name", converted.CONVERTED)
def test_what_llama_cpp_converted_is_the_model_that_it_was_given(name, tmp_path):
    with zipfile.ZipFile(converted.FOLDER / "converted_gguf.zip") as archive:
        model = mcsd.load_model(archive.extract(f"{name}.gguf", tmp_path), dtype="float32")
    tiny.assert_stands_for(model, tiny.params(converted.settings(name)), atol=1e-6)

    def spelt(architecture):
        architecture = (
            dataclasses.replace(architecture, ff_width=1) if "moe" in name else architecture
        )
        return re.sub(
            r"\d+\.\d+(e-\d+)?", lambda number: f"{float(number[0]):.4g}", repr(architecture)
        )

    assert spelt(model.architecture) == spelt(describe(converted.settings(name)))


def test_logits_of_a_mixed_file_are_those_of_its_weights_and_nearly_so_in_integers(file):
    tokens, expected = np.arange(9)[None] * 29, mcsd.from_params(ggufs.CONFIG, file[1])
    expected = np.asarray(mcsd.logits(expected, tokens))
    np.testing.assert_allclose(
        mcsd.logits(mcsd.load_model(file[0], dtype="float32"), tokens), expected, atol=1e-4
    )
    model = mcsd.load_model(file[0])
    assert model.dtype.itemsize == 2 and isinstance(
        model.weights["blocks.0.key_value.weight"], tuple
    )
    assert np.std(mcsd.logits(model, tokens) - expected) < 0.05 * expected.std()


@pytest.mark.slow
def test_one_file_is_enough_for_a_pipeline_and_serves_as_its_own_draft(file, mcsd_command):
    pipeline = mcsd.Pipeline.from_pretrained(*[file[0]] * 2, dtype="float32")
    prompt, original = "Grüße <end>", tiny.tokenizer()
    tokens = pipeline.encode(prompt)
    assert tokens == original.apply_chat_template(
        [{"role": "user", "content": prompt}], return_dict=False
    )
    answer = pipeline.generate(prompt, tree="2x1", max_new_tokens=6, eos_ids=[])
    expected = tiny.greedy_reference(
        tiny.as_floats(pipeline.target), np.array([tokens]), np.array([len(tokens)]), 6
    )
    assert (answer.tokens, answer.stats.rounds, pipeline.eos_ids) == (
        expected[0].tolist(),
        2,
        (257,),
    )
    with pytest.raises(mcsd.InputError, match="quantised checkpoint"):
        mcsd.save_model(pipeline.target, file[0].parent / "saved")
    with pytest.raises(mcsd.InputError, match="quantised checkpoint"):
        mcsd.distill(pipeline, ["a", "b", "c"], file[0].parent / "distilled")


def test_quantised_weights_are_never_rounded_again(file, tmp_path):
    model = mcsd.load_model(file[0], int8=True)
    tiny.assert_stands_for(mcsd.load_model(file[0], dtype="float32", int8=True), file[1])
    assert (
        mcsd.quantize(model).weights["blocks.0.out.weight"].codes
        is model.weights["blocks.0.out.weight"].codes
    )
    ggufs.write_llama(tmp_path / "wide.gguf", usual="Q8_0")
    with pytest.raises(mcsd.InputError, match="quantised to 8 bits already"):
        mcsd.quantize(mcsd.load_model(tmp_path / "wide.gguf"), bits=4)


def test_update_takes_weights_of_the_same_types_and_no_others(tmp_path):
    for kind in ("Q4_0", "IQ4_NL"):  # whose arrays have the same shapes
        ggufs.write_llama(tmp_path / f"{kind}.gguf", usual=kind)
    pipeline = mcsd.Pipeline.from_pretrained(tmp_path / "Q4_0.gguf")
    pipeline.update(target=mcsd.load_model(tmp_path / "Q4_0.gguf"))
    for other in (mcsd.load_model(tmp_path / "IQ4_NL.gguf"), tiny.as_floats(pipeline.target)):
        with pytest.raises(mcsd.InputError, match="not quantised as the old one is"):
            pipeline.update(target=other)


@pytest.mark.slow
@pytest.mark.parametrize("ways", [{"data": 2, "model": 4}, {"fsdp": 2, "model": 2}])
def test_a_mesh_splits_inside_blocks_without_loss(file, ways):
    if jax.device_count() < 8:
        pytest.skip("needs 8 devices")
    model, tokens = (
        mcsd.load_model(file[0], dtype="float32", mesh=mcsd.make_mesh(**ways)),
        np.arange(18).reshape(2, 9),
    )
    tiny.assert_stands_for(model, file[1])
    out = model.weights["blocks.0.out.weight"]
    assert out.codes.addressable_shards[0].data.size * 4 == out.codes.size
    np.testing.assert_allclose(
        mcsd.logits(model, tokens), mcsd.logits(tiny.as_floats(model), tokens), atol=1e-4
    )


def test_a_tied_embedding_is_held_once(tmp_path):
    ggufs.write_llama(tmp_path / "tied.gguf", without=["output"])
    model = mcsd.load_model(tmp_path / "tied.gguf")
    assert model.output is None and isinstance(model.weights["embedding.weight"], Quantized)


def test_any_part_opens_a_split_model_and_a_missing_one_is_named(tmp_path):
    floats = ggufs.write_llama(tmp_path / "big.gguf", split_max_tensors=5)
    first, second, third = sorted(tmp_path.iterdir())
    tiny.assert_stands_for(mcsd.load_model(second, dtype="float32"), floats)
    tiny.assert_stands_for(mcsd.load_model(f"{tmp_path}:BIG", dtype="float32"), floats)
    third.unlink()
    with pytest.raises(mcsd.InputError, match=r"big-00003-of-00003\.gguf is missing"):
        mcsd.load_model(first)
    with pytest.raises(mcsd.InputError, match="one of 3 parts"):
        mcsd.load_model(first.rename(tmp_path / "renamed.gguf"))


def test_a_type_picks_its_own_file_and_a_folder_lists_them(tmp_path):
    for name in ("m-F16", "m-BF16", "m-Q8_0", "m-UD-Q8_0", "mmproj-F16", "a.Q4_0", "b.Q4_0"):
        ggufs.write_llama(tmp_path / f"{name}.gguf", usual="Q8_0")
    for asked, name in {
        "f16": "m-F16",
        "Q8_0": "m-Q8_0",
        "UD-Q8_0": "m-UD-Q8_0",
        "a.Q4_0.gguf": "a.Q4_0",
    }.items():
        assert mcsd.load_model(f"{tmp_path}:{asked}").source.location == str(
            tmp_path / f"{name}.gguf"
        )
    causes = {
        ":Q4_0": "several GGUF files",
        ":Q2_K": "no GGUF file of the type Q2_K; it has a.Q4_0",
        "": "by its type",
    }
    for ending, cause in (causes | {"/none.gguf": "there is no file"}).items():
        with pytest.raises(mcsd.InputError, match=cause):
            mcsd.load_model(f"{tmp_path}{ending}")


@pytest.mark.parametrize(
    ("asked", "names"),
    [
        ("Q4_K_M", ["m-q4_k_m", "m-q4_k_m-00001-of-00002", "m-q4_k_m-00002-of-00002"]),
        ("Q4_K_M", ["m-Q4_K_M", "Q4_K_M/m-Q4_K_M-00001-of-00001"]),
        ("Q4_K_M", ["m-Q4_K_M-imat", "m-Q4_K_S-imat", "imatrix"]),
        ("Q4_K_M", ["m-Q4_K_M", "m-Q4_K_M-imat"]),
        ("Q4_K_M-imat", ["m-Q4_K_M-imat", "m-Q4_K_M"]),
        ("Q4_K_M", ["m_q4_k_m_imatrix"]),
        ("Q4_K_M", ["Q4_K_M/m-00001-of-00001", "Q8_0/m-00001-of-00001"]),
        ("Q6_K", ["m.Q6_K.v2", "m.Q6_K_L"]),
        ("Q8_0", ["long-name-Q8_0", "mtp-m-Q8_0", "eagle3-m-Q8_0"]),
        ("m-Q8_0-00001-of-00001.gguf", ["m-Q8_0-00001-of-00001"]),
    ],
)
def test_a_type_finds_its_file_however_a_repository_names_it(tmp_path, asked, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.gguf").touch()
    assert find_gguf(f"{tmp_path}:{asked}") == tmp_path / f"{names[0]}.gguf"


def test_a_type_never_chooses_between_two_models_or_takes_a_longer_type(tmp_path):
    for name in ("m-7B-Q8_0", "m-1.5B-Q8_0", "m-7B-Q6_K_L"):
        (tmp_path / f"{name}.gguf").touch()
    with pytest.raises(mcsd.InputError, match="several GGUF files"):
        find_gguf(f"{tmp_path}:Q8_0")
    with pytest.raises(mcsd.InputError, match="no GGUF file of the type Q6_K"):
        find_gguf(f"{tmp_path}:Q6_K")
    assert find_gguf(f"{tmp_path}:7B-Q8_0").name == "m-7B-Q8_0.gguf"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-100], r"is truncated: \S+ ends at byte"),
        (lambda data: data[:900], "truncated or damaged, in its header"),
        (lambda data: b"", "no GGUF file"),
        (lambda data: b"version https://git-lfs", "no GGUF file"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (
            lambda data: data.replace(b"\5\0\0\0\0\0\0\0llama", b"\5\0\0\0\0\0\0\0mamba"),
            "architecture 'mamba'",
        ),
        (lambda data: data.replace(b"block_count", b"block_cxxxx"), "no llama.block_count"),
        (
            lambda data: data.replace(b"attn_norm", b"attn_xxxx"),
            "no tensor 'model.layers.0.input_layernorm.weight'",
        ),
        (
            lambda data: data.replace(struct.pack("<QI", 256, 12), struct.pack("<QI", 256, 16)),
            "type IQ2_XXS",
        ),
        (
            lambda data: data.replace(struct.pack("<QI", 256, 12), struct.pack("<QI", 256, 99)),
            "type number 99",
        ),
    ],
)
def test_a_bad_file_gets_an_error_that_names_the_cause(file, tmp_path, change, cause):
    (tmp_path / "bad.gguf").write_bytes(change(file[0].read_bytes()))
    with pytest.raises(mcsd.InputError, match=cause):
        mcsd.load_model(tmp_path / "bad.gguf")


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    place=st.one_of(st.integers(0, 450), st.integers(4300, 5300)),
    value=st.sampled_from([0, 1, 9, 255]),
)
def test_a_damaged_header_is_refused_or_read_and_never_a_fault(file, tmp_path, place, value):
    data = bytearray(file[0].read_bytes())
    data[place] = value
    (path := tmp_path / f"{place}-{value}.gguf").write_bytes(data)
    try:
        assert mcsd.load_model(path).vocab_size == ggufs.VOCAB
    except mcsd.InputError as error:
        assert path.name in str(error)


def test_sampling_settings_and_further_end_tokens_come_from_the_metadata(tmp_path):
    given = {
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 20,
        "tokenizer.ggml.eot_token_id": 256,
    }
    ggufs.write_llama(tmp_path / "model.gguf", metadata=given)
    pipeline = mcsd.Pipeline.from_pretrained(tmp_path / "model.gguf")
    assert (
        pipeline.resolver.defaults.sampling.temperature,
        pipeline.resolver.defaults.sampling.top_k,
    ) == (0.7, 20)
    assert pipeline.eos_ids == (257, 256)


@pytest.mark.parametrize("key", ["mirostat", "xtc_probability", "penalty_last_n"])
def test_a_sampler_that_we_lack_is_refused_by_name(tmp_path, key):
    given = {"general.sampling.penalty_repeat": 1.1, f"general.sampling.{key}": 1}
    ggufs.write_llama(tmp_path / "model.gguf", metadata=given)
    with pytest.raises(mcsd.InputError, match=f"sets general.sampling.{key} to 1"):
        mcsd.load_model(tmp_path / "model.gguf")
