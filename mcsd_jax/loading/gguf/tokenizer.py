"""A `transformers` tokenizer, with its chat templates, from a GGUF file's metadata."""

from collections.abc import Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from mcsd_jax.loading.files import UnsupportedTokenizerError
from mcsd_jax.loading.gguf.file import GGUF
from mcsd_jax.system import lazy

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # These are GGUF's numbers for types of tokens.
_SPACE = "▁"
_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
)

# A file names the pattern that cuts text into words, and does not hold it. These are the models' own.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTIONS, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN3_5 = rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
# In these, a word that is a token is never merged.
_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "smaug-bpe", "tekken")
_COMPOSED = ("qwen2", "deepseek-r1-qwen", "qwen35")  # Their text is normalised to NFC.
_PATTERNS = {
    **dict.fromkeys(("gpt-2", "default"), (_GPT2,)),
    "smollm": (r"\p{N}", _GPT2),
    **dict.fromkeys(_WHOLE_WORDS, (_LLAMA3,)),
    **dict.fromkeys(_COMPOSED, (_QWEN2,)),
    "tekken": (_TEKKEN,),
    "qwen35": (_QWEN3_5,),
}


def has_tokenizer(file: GGUF) -> bool:
    return bool(_own(file, "tokens", None))


def tokenizer_of(file: GGUF) -> Any:
    tokens, kind = _own(file, "tokens"), _own(file, "model")
    types = _own(file, "token_type", [1] * len(tokens))
    if kind not in ("gpt2", "llama", "gemma4"):
        raise _unsupported(file, f"a tokenizer of the kind {kind!r}")
    backend = _byte_level(file, tokens) if kind == "gpt2" else _sentencepiece(file, tokens, types)
    # A run of spaces is no marker in the text, but a token that merges make.
    added = [
        AddedToken(token, special=own != _USER_DEFINED, normalized=False)
        for token, own in zip(tokens, types, strict=True)
        if own in (_UNKNOWN, _CONTROL, _USER_DEFINED) and (kind == "gpt2" or token.strip(f" {_SPACE}"))
    ]
    backend.add_tokens(added)
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    ids = {ours: _own(file, f"{theirs}_token_id", -1) for ours, theirs in roles.items()}
    named = {f"{role}_token": tokens[number] for role, number in ids.items() if 0 <= number < len(tokens)}
    begins = kind != "gpt2" or _own(file, "pre", None) in ("llama3", "llama-v3", "llama-bpe", "tekken")
    if _own(file, "add_bos_token", begins) and "bos_token" in named:
        backend.post_processor = processors.TemplateProcessing(
            single=["first", "$A"],
            special_tokens=[{"id": "first", "ids": [ids["bos"]], "tokens": [named["bos_token"]]}],
        )
    return lazy.transformers().PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_templates(file), clean_up_tokenization_spaces=False, **named
    )


def end_ids(file: GGUF) -> list[int]:
    """Returns the end tokens that the file names, and the usual ones too, since it has room for only a few."""
    named = [_own(file, f"{role}_token_id", None) for role in ("eos", "eot", "eom")]
    tokens = zip(_own(file, "tokens", ()), _own(file, "token_type", ()), strict=False)
    usual = [number for number, (token, kind) in enumerate(tokens) if kind == _CONTROL and token in _ENDS]
    return [number for number in dict.fromkeys([*named, *usual]) if number is not None]


def _own(file: GGUF, key: str, *default: object) -> Any:
    return file.get(f"tokenizer.ggml.{key}", *default)


def _unsupported(file: GGUF, what: str) -> UnsupportedTokenizerError:
    return UnsupportedTokenizerError(
        f"{file.path} has {what}, which is not supported; name the original with tokenizer="
    )


def _templates(file: GGUF) -> str | dict[str, str] | None:
    default, names = file.get("tokenizer.chat_template", None), file.get("tokenizer.chat_templates", ())
    others = {name: file.get(f"tokenizer.chat_template.{name}") for name in names if name != "default"}
    return {"default": default, **others} if default and others else default


def _merges(file: GGUF) -> list[tuple[str, str]]:
    return [(merge[: (at := merge.index(" ", 1))], merge[at + 1 :]) for merge in _own(file, "merges", ())]


def _byte_level(file: GGUF, tokens: Sequence[str]) -> tokenizers.Tokenizer:
    # Without its name the pattern is unknown, unless the model is GPT-2. A wrong one would quietly change the tokens.
    if (name := _own(file, "pre", "default")) not in _PATTERNS:
        raise _unsupported(file, f"the pre-tokenizer {name!r}")
    vocabulary = {token: number for number, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(BPE(vocabulary, _merges(file), ignore_merges=name in _WHOLE_WORDS))
    if _own(file, "normalizer.nfc", name in _COMPOSED):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _PATTERNS[name]]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(file: GGUF, tokens: Sequence[str], types: Sequence[int]) -> tokenizers.Tokenizer:
    vocabulary = {token if token.strip(" ") else _SPACE * len(token): number for number, token in enumerate(tokens)}
    # Gemma's pieces are in the order of their merges, and its scores are not.
    scores = None if file.architecture.startswith("gemma") else _own(file, "scores", None)
    merges = _merges(file) or _implied_merges(vocabulary, scores or [0] * len(tokens))
    unknown = next((token for token, kind in zip(tokens, types, strict=True) if kind == _UNKNOWN), None)
    backend = tokenizers.Tokenizer(BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if _own(file, "add_space_prefix", _own(file, "model") == "llama"):
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
        steps.append(decoders.Strip(" ", left=1))
    else:
        backend.normalizer = normalizers.Replace(" ", _SPACE)
    backend.decoder = decoders.Sequence(steps)
    return backend


def _implied_merges(vocabulary: dict[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """Returns merges that imitate SentencePiece, which joins the two neighbours that make the best-scoring piece."""
    pieces = sorted(vocabulary, key=lambda piece: -scores[vocabulary[piece]])
    cuts = ((piece[:at], piece[at:]) for piece in pieces for at in range(len(piece) - 1, 0, -1))
    return [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
