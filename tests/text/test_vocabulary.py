"""A target and a draft pair if their tokens mean the same, however each pads its table."""

import itertools
import json

import pytest
import tokenizers
import transformers

import mcsd_jax as mcsd
from mcsd_jax.text.vocabulary import check_same_vocabulary
from tests import ggufs, tiny


def extended(tokens, merges=()):
    """The tiny tokenizer, with further ordinary tokens after its bytes."""
    described = json.loads(tiny.tokenizer().backend_tokenizer.to_str()) | {"added_tokens": []}
    described["model"]["vocab"] |= {token: 256 + number for number, token in enumerate(tokens)}
    described["model"]["merges"] = list(merges)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(described))
    )


def test_padding_may_differ_in_its_length_and_its_names():
    padded = [
        extended([]),
        extended(["[PAD256]"]),
        extended(["<unused0>", "<unused1>", "<unused2>"]),
    ]
    for target, draft in itertools.permutations(padded, 2):
        check_same_vocabulary(target, draft, "target", "draft")


@pytest.mark.parametrize("padding", [[], ["[PAD256]"]])
def test_a_token_that_text_encodes_to_is_no_padding(padding):
    for target, draft in itertools.permutations(
        [extended(padding), extended(["ab"], [["a", "b"]])]
    ):
        with pytest.raises(mcsd.InputError, match="different tokenizers: id 256"):
            check_same_vocabulary(target, draft, "target", "draft")


def test_a_named_tokenizer_serves_a_draft_whose_pattern_is_unknown_too(tmp_path):
    path = tmp_path / "model.gguf"
    ggufs.write_llama(path, usual="F16", metadata={"tokenizer.ggml.pre": "novel"})
    assert mcsd.Pipeline.from_pretrained(path, path, tokenizer=tiny.tokenizer()).draft is not None
    with pytest.raises(mcsd.InputError, match="different tokenizers"):
        mcsd.Pipeline.from_pretrained(path, path, tokenizer=tiny.tokenizer(reverse=True))
