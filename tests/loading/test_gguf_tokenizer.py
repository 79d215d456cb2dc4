"""The tokenizer of a GGUF file, and the tokens that end its answers."""

import pytest

import mcsd_jax as mcsd
from mcsd_jax.loading.load import Checkpoint
from mcsd_jax.loading.tokenizers import find_tokenizer, source_of_tokenizer
from tests import ggufs, tiny

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
BYTES = tiny.tokenizer().convert_ids_to_tokens(range(256))
PIECES = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
SENTENCEPIECE = {
    "model": "llama",
    "pre": "default",
    "tokens": PIECES,
    "scores": [0.0] * 9 + [-3.0, -1.0, -2.0],
    "token_type": [UNKNOWN, CONTROL, CONTROL, BYTE, BYTE] + [NORMAL] * 7,
    "eos_token_id": None,
}


def write(path, **own):
    ggufs.write_llama(
        path, usual="F16", metadata={f"tokenizer.ggml.{key}": value for key, value in own.items()}
    )
    return path


def tokenizer_with(tmp_path, **own):
    return find_tokenizer(source_of_tokenizer(write(tmp_path / "t.gguf", **own)))


def after_the_bytes(types):
    """The keys for a vocabulary of every byte, and then these tokens."""
    return {"tokens": BYTES + list(types), "token_type": [NORMAL] * 256 + list(types.values())}


def pieces(tokenizer, text):
    return " ".join(tokenizer.convert_ids_to_tokens(tokenizer.encode(text)))


def words(tokenizer, text):
    return " ".join(
        word for word, _ in tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    )


def test_sentencepiece_joins_the_best_pair_first_and_falls_back_on_bytes(tmp_path):
    tokenizer = tokenizer_with(tmp_path, **SENTENCEPIECE, bos_token_id=1)
    assert pieces(tokenizer, "abc é</s>") == "<s> ▁a bc ▁ <0xC3> <0xA9> </s>"
    assert tokenizer.decode(tokenizer.encode("abc é</s>"), skip_special_tokens=True) == "abc é"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "<s> ▁ ▁a </s> ▁a"),
        ({"metaspace.prepend_scheme": "first"}, "<s> ▁a </s> a"),
        ({"metaspace.prepend_scheme": "never"}, "<s> ▁a </s> a"),
        (
            {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True},
            "▁a </s> a </s>",
        ),
        ({"pre": "gemma4", "merges": ["▁ a"], "add_bos_token": False}, "<s> ▁a </s> a"),
    ],
    ids=str,
)
def test_spaces_and_first_and_last_tokens_are_added_as_the_file_says(tmp_path, keys, expected):
    assert pieces(tokenizer_with(tmp_path, **SENTENCEPIECE | keys), " a</s>a") == expected


@pytest.mark.parametrize(
    ("pre", "text", "expected"),
    [
        ("gpt-2", "1234", "1234"),
        ("llama-bpe", "1234", "123 4"),
        ("qwen2", "1234", "1 2 3 4"),
        ("olmo", "1234.it's", "1234 . it 's"),
        ("dbrx", "1234.it's", "123 4 .it 's"),
        ("glm4", "1234.it's", "123 4 .it 's"),
        ("gpt-4o", "1234camelCase's", "123 4 camel Case's"),
        ("deepseek-v3", "1234.it's", "123 4 .it 's"),
    ],
)
def test_text_is_cut_by_the_pattern_that_the_file_names(tmp_path, pre, text, expected):
    assert words(tokenizer_with(tmp_path, pre=pre), text) == expected


def test_phi_3s_markers_take_the_spaces_after_them(tmp_path):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in SENTENCEPIECE.items()}
    path = ggufs.write(tmp_path / "t.gguf", {"general.architecture": "phi3"} | metadata, {})
    assert pieces(find_tokenizer(source_of_tokenizer(path)), "</s>\n a") == "<s> </s> ▁a"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"pre": None}, "not named in tokenizer.ggml.pre"),
        ({"pre": "default"}, "not named in tokenizer.ggml.pre"),
        ({"normalizer.lowercase": True}, "tokenizer.ggml.normalizer.lowercase"),
    ],
    ids=str,
)
def test_a_tokenizer_that_we_could_only_guess_at_must_be_named(tmp_path, keys, cause):
    path = write(tmp_path / "t.gguf", **keys)
    with pytest.raises(mcsd.InputError, match=f"{cause}.*tokenizer="):
        mcsd.Pipeline.from_pretrained(path)
    assert mcsd.Pipeline.from_pretrained(path, tokenizer=tiny.tokenizer()).encode("a")


def test_llama_3s_vocabulary_gets_its_pattern_although_the_file_names_none(tmp_path):
    tokens = BYTES + [f"word{number}" for number in range(256, 128010)]
    tokens[128000] = "<|begin_of_text|>"
    tokens[128009] = "<|eot_id|>"
    metadata = {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": tokens,
    }
    tokenizer = find_tokenizer(source_of_tokenizer(ggufs.write(tmp_path / "t.gguf", metadata, {})))
    assert words(tokenizer, "1234") == "123 4"


@pytest.mark.parametrize(
    ("types", "keys", "ends"),
    [
        ({"<turn|>": CONTROL, "<|tool_response>": USER_DEFINED, "</s>": NORMAL}, {}, {256, 257}),
        ({"<|im_end|>": NORMAL, "<|end|>": USER_DEFINED, "</s>": CONTROL}, {}, {256, 257, 258}),
        ({"<|end|>": CONTROL, "<|return|>": CONTROL, "<|call|>": CONTROL}, {}, {257, 258}),
        (
            {"<|fim_prefix|>": CONTROL, "<|fim_pad|>": USER_DEFINED, "<|file_sep|>": USER_DEFINED},
            {},
            {257, 258},
        ),
        ({"<own>": CONTROL, "<|fim_pad|>": CONTROL}, {"fim_pad_token_id": 256}, {256}),
        (
            {"<one>": CONTROL, "<two>": CONTROL},
            {"eos_token_ids": [256, 257], "eot_token_id": 9999},
            {256, 257},
        ),
    ],
    ids=["Gemma 4", "any type", "gpt-oss", "code", "code by id", "Ollama's list"],
)
def test_an_answer_ends_wherever_llama_cpp_ends_it(tmp_path, types, keys, ends):
    path = write(tmp_path / "t.gguf", **after_the_bytes(types), **keys, eos_token_id=None)
    assert set(Checkpoint.open(path).source.eos_ids) == ends


def test_the_marker_of_a_turns_end_is_one_token_although_the_file_calls_it_ordinary(tmp_path):
    tokenizer = tokenizer_with(
        tmp_path, **after_the_bytes({"<|im_end|>": NORMAL, "</s>": NORMAL}), eos_token_id=256
    )
    assert pieces(tokenizer, "<|im_end|></s>") == "<|im_end|> < / s >"


@pytest.mark.parametrize("padding", [UNUSED, USER_DEFINED])
def test_padding_and_tokens_without_a_row_are_no_part_of_the_vocabulary(tmp_path, padding):
    types = {"[PAD256]": padding, "<end>": CONTROL} | {
        f"[PAD{token}]": padding for token in range(258, ggufs.VOCAB)
    }
    tokenizer = tokenizer_with(tmp_path, **after_the_bytes(types | {"<image>": CONTROL}))
    # Padding between tokens has to stay, since the library for constraints allows no gap in the ids.
    assert sorted(tokenizer.get_vocab().values()) == list(range(258))
    assert tokenizer.decode([257, 260]) == "<end>"


def test_a_padded_file_pairs_with_a_model_that_is_not_padded(tmp_path):
    models = [write(tmp_path / "padded.gguf"), tiny.write_text_model(tmp_path / "plain")]
    for target, draft in (models, models[::-1]):
        assert mcsd.Pipeline.from_pretrained(target, draft).draft is not None
