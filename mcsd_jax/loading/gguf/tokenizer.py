"""A `transformers` tokenizer, with its chat templates, from a GGUF file's metadata."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from mcsd_jax.loading.files import UnsupportedTokenizerError
from mcsd_jax.loading.gguf.file import GGUF
from mcsd_jax.loading.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer, recognise
from mcsd_jax.loading.gguf.special_tokens import end_ids, ends_by_text, token_id
from mcsd_jax.system import lazy

# These are GGUF's types of tokens.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_SPACE = "▁"
_PREFIX = "tokenizer.ggml."
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# Tokens like `[PAD123]` only fill the vocabulary up to the embedding's size. Older converters and Ollama's mark them as
# user-defined and not as unused, so we recognise them by their text.
_PADDING = re.compile(r"\[PAD\d+\]")
_KNOWN_KEYS = re.compile(
    r"""model | pre | tokens | token_type | scores | merges | suppress_tokens | \w+_token_ids? | add_\w+_token
    | add_space_prefix | metaspace\.prepend_scheme | normalizer\.nfc
    # We ignore these keys, since llama.cpp does not use them for the kinds of tokenizer that we read.
    | token_type_count | remove_extra_whitespaces | precompiled_charsmap | clean_spaces""",
    re.VERBOSE,
)


def has_tokenizer(file: GGUF) -> bool:
    return bool(_own(file, "tokens", None))


def tokenizer_of(file: GGUF, *, only_vocabulary: bool = False) -> Any:
    """Builds the file's tokenizer.

    With `only_vocabulary`, an unknown pre-tokenizer is no error. The token ids are then right, but encoding may not be.
    """
    if not only_vocabulary:
        _refuse_unknown_keys(file)
    types = _token_types(file)
    tokens = _own(file, "tokens")[: len(types)]
    vocabulary = {text: token for token, text in enumerate(tokens)}
    kind = _kind(file)
    if kind == "gpt2":
        pre_tokenizer = PRE_TOKENIZERS["gpt-2"] if only_vocabulary else _pre_tokenizer(file)
        backend = _byte_level(file, vocabulary, pre_tokenizer)
        add_bos = _own(file, "add_bos_token", pre_tokenizer.add_bos)
    else:
        unknown = tokens[types.index(_UNKNOWN)] if _UNKNOWN in types else None
        backend = _sentencepiece(file, vocabulary, unknown)
        # Gemma 4 always needs a BOS token, although its earliest files set `add_bos_token` to false.
        add_bos = kind == "gemma4" or _own(file, "add_bos_token", True)
    added = [
        AddedToken(
            text,
            special=token_type != _USER_DEFINED,
            normalized=False,
            rstrip=_strips_spaces(file, text),
        )
        for text, token_type in zip(tokens, types, strict=True)
        if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        # SentencePiece files list runs of spaces as user-defined, but BPE merges must produce those, so we do not
        # register them as added tokens.
        and (kind == "gpt2" or text.strip(f" {_SPACE}"))
    ]
    backend.add_tokens(added)
    backend.post_processor = _post_processor(file, add_bos)
    ids = {name: token_id(file, role) for name, role in _ROLES.items()}
    named = {
        name: tokens[token]
        for name, token in ids.items()
        if token is not None and token < len(tokens)
    }
    return lazy.transformers().PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_templates(file),
        clean_up_tokenization_spaces=False,
        **named,
    )


def _own(file: GGUF, key: str, *default: object) -> Any:
    return file.get(_PREFIX + key, *default)


def _unsupported(file: GGUF, what: str) -> UnsupportedTokenizerError:
    return UnsupportedTokenizerError(
        f"{file.path} has {what}, which is not supported; name the original model's tokenizer with tokenizer="
    )


def _refuse_unknown_keys(file: GGUF) -> None:
    for name, value in file.metadata.items():
        if (
            name.startswith(_PREFIX)
            and value
            and not _KNOWN_KEYS.fullmatch(name.removeprefix(_PREFIX))
        ):
            raise _unsupported(file, f"the setting {name}")


def _kind(file: GGUF) -> str:
    kind = _own(file, "model")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise _unsupported(file, f"a tokenizer of the kind {kind!r}")
    # Ollama writes Gemma 4's tokenizer as a "llama" one.
    is_gemma4 = _own(file, "pre", None) == "gemma4" or (
        kind == "llama" and file.architecture == "gemma4"
    )
    return "gemma4" if is_gemma4 else kind


def _token_types(file: GGUF) -> list[int]:
    """Returns the type of each token of the vocabulary.

    It leaves out the tokens that the embedding table has no row for, and those that only pad the list to the table's
    size. The original tokenizer lacks the padding too, and models of one family pad to different sizes.
    """
    tokens = _own(file, "tokens")
    listed = _own(file, "token_type", [_NORMAL] * len(tokens))
    types = [listed[token] for token in range(min(len(tokens), file.vocab_size))]
    last_end = max(end_ids(file), default=0)
    for token in range(len(types) - 1, last_end, -1):
        if types[token] != _UNUSED and not _PADDING.fullmatch(tokens[token]):
            break
        types.pop()
    # Some files mark an end-of-turn token as normal, so its text in a chat template would be split into several tokens.
    # We make such tokens control tokens, except `</s>`, which really is ordinary text in Qwen's vocabulary.
    for text, token in ends_by_text(file).items():
        if token < len(types) and types[token] == _NORMAL and text != "</s>":
            types[token] = _CONTROL
    return types


def _strips_spaces(file: GGUF, marker: str) -> bool:
    """Returns whether a special token swallows the white space after it, as most of Phi-3's do. GGUF does not record
    this.
    """
    is_phi3 = file.architecture == "phi3" and _kind(file) == "llama"
    return is_phi3 and marker not in ("<unk>", "<s>", "<|endoftext|>")


def _post_processor(file: GGUF, add_bos: bool) -> processors.TemplateProcessing:
    tokens = _own(file, "tokens")
    wanted = {"bos": add_bos, "eos": _own(file, "add_eos_token", False)}
    ids = {
        role: token
        for role in wanted
        if wanted[role] and (token := token_id(file, role)) is not None
    }
    return processors.TemplateProcessing(
        single=[piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in ids],
        special_tokens=[
            {"id": role, "ids": [token], "tokens": [tokens[token]]} for role, token in ids.items()
        ],
    )


def _templates(file: GGUF) -> str | dict[str, str] | None:
    default = file.get("tokenizer.chat_template", None)
    names = file.get("tokenizer.chat_templates", ())
    others = {
        name: file.get(f"tokenizer.chat_template.{name}") for name in names if name != "default"
    }
    return {"default": default, **others} if default and others else default


def _merges(file: GGUF) -> list[tuple[str, str]]:
    """Returns the BPE merges. The file stores each as two pieces with a space between, and a piece may be a space."""
    merges = []
    for merge in _own(file, "merges", ()):
        space = merge.index(" ", 1)
        merges.append((merge[:space], merge[space + 1 :]))
    return merges


def _pre_tokenizer(file: GGUF) -> PreTokenizer:
    """Returns the file's pre-tokenizer, and never guesses, since a wrong one would quietly change the tokens."""
    name = _own(file, "pre", "")
    # A converter writes "default" when it does not know the pattern.
    if name in ("", "default"):
        name = recognise(_own(file, "tokens"))
    if name is None:
        raise _unsupported(
            file, f"a byte-level tokenizer whose pattern is not named in {_PREFIX}pre"
        )
    if name not in PRE_TOKENIZERS:
        raise _unsupported(file, f"the pre-tokenizer {name!r}")
    return PRE_TOKENIZERS[name]


def _byte_level(
    file: GGUF, vocabulary: dict[str, int], pre_tokenizer: PreTokenizer
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(
        BPE(vocabulary, _merges(file), ignore_merges=pre_tokenizer.ignore_merges)
    )
    if _own(file, "normalizer.nfc", pre_tokenizer.nfc):
        backend.normalizer = normalizers.NFC()
    splits = [
        pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns
    ]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(
    file: GGUF, stored: Mapping[str, int], unknown: str | None
) -> tokenizers.Tokenizer:
    vocabulary = {
        text if text.strip(" ") else _SPACE * len(text): token for text, token in stored.items()
    }
    is_gemma = file.architecture.startswith("gemma") or _kind(file) == "gemma4"
    # The scores normally rank the BPE merges. Gemma's do not, so we ignore them and go by its token ids, which are in
    # the order of its merges.
    scores = None if is_gemma else _own(file, "scores", None)
    merges = _merges(file) or _implied_merges(vocabulary, scores)
    backend = tokenizers.Tokenizer(
        BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    encoding_steps: list[normalizers.Normalizer] = (
        [normalizers.NFC()] if _own(file, "normalizer.nfc", False) else []
    )
    decoding_steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = _own(file, "metaspace.prepend_scheme", None)
    if _own(file, "add_space_prefix", not is_gemma) and scheme != "never":
        decoding_steps.append(decoders.Strip(" ", left=1))
        if scheme:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(
                _SPACE, prepend_scheme=scheme, split=False
            )
        else:
            # As in llama.cpp, each stretch of text between special tokens is prefixed with a space, even if it begins
            # with one.
            encoding_steps.append(normalizers.Prepend(_SPACE))
    backend.normalizer = normalizers.Sequence([*encoding_steps, normalizers.Replace(" ", _SPACE)])
    backend.decoder = decoders.Sequence(decoding_steps)
    return backend


def _implied_merges(
    vocabulary: Mapping[str, int], scores: Sequence[float] | None
) -> list[tuple[str, str]]:
    """Returns merges that imitate SentencePiece, which joins the two neighbours that make the best-scoring piece."""
    pieces = (
        sorted(vocabulary, key=lambda piece: -scores[vocabulary[piece]]) if scores else vocabulary
    )
    cuts = ((piece[:at], piece[at:]) for piece in pieces for at in range(len(piece) - 1, 0, -1))
    return [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
