"""The regular expressions that split text into words before BPE. A GGUF file stores only the name of its set of
them.
"""

import dataclasses
from collections.abc import Sequence

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN3_5 = rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_ASCII_PUNCTUATION = r"[!-/:-@\[-`{-~]"
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # These are Chinese characters, hiragana and katakana.
    rf"{_ASCII_PUNCTUATION}[A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)


@dataclasses.dataclass(frozen=True)
class PreTokenizer:
    """The rules for splitting text before BPE, which a GGUF file gives only as a name in `tokenizer.ggml.pre`.

    Attributes:
        patterns: applied in order, each to the pieces that the one before made.
        ignore_merges: whether a word that is in the vocabulary becomes one token, without running the BPE merges.
        nfc, add_bos: whether text is normalised to NFC, and gets a BOS token, unless the file says otherwise.
    """

    patterns: tuple[str, ...]
    ignore_merges: bool = False
    nfc: bool = False
    add_bos: bool = False


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2,)),
    "smollm": PreTokenizer((r"\p{N}", _GPT2)),
    **dict.fromkeys(
        ("llama3", "llama-v3", "llama-bpe"),
        PreTokenizer((_LLAMA3,), ignore_merges=True, add_bos=True),
    ),
    "smaug-bpe": PreTokenizer((_LLAMA3,), ignore_merges=True),
    **dict.fromkeys(
        ("tekken", "pixtral"), PreTokenizer((_TEKKEN,), ignore_merges=True, add_bos=True)
    ),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer((_QWEN2,), nfc=True)),
    "qwen35": PreTokenizer((_QWEN3_5,), nfc=True),
    # GPT-NeoX and Pythia use this pre-tokenizer too.
    **dict.fromkeys(("olmo", "mpt"), PreTokenizer((_GPT2,), nfc=True)),
    "dbrx": PreTokenizer((_LLAMA3,)),  # OLMo 2, OLMo 3 and Phi-4 have this one.
    "gpt-4o": PreTokenizer((_GPT4O,), ignore_merges=True),  # gpt-oss and Phi-4-mini have this one.
    "glm4": PreTokenizer((_LLAMA3,), ignore_merges=True),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
}
# For each well-known vocabulary, a few tokens at ids where no other vocabulary has them. `recognise` identifies a
# vocabulary by these.
_LANDMARKS = {
    "gpt-2": {50255: "Ġgazed", 50256: "<|endoftext|>"},
    "olmo": {0: "<|endoftext|>", 1: "<|padding|>", 50276: "  "},
    "llama-bpe": {128000: "<|begin_of_text|>", 128009: "<|eot_id|>"},
    "qwen2": {151643: "<|endoftext|>", 151644: "<|im_start|>"},
}


def recognise(tokens: Sequence[str]) -> str | None:
    """Returns the name of the pre-tokenizer that belongs to a well-known vocabulary, for a file that names none."""
    for name, landmarks in _LANDMARKS.items():
        if all(token < len(tokens) and tokens[token] == text for token, text in landmarks.items()):
            return name
    return None
