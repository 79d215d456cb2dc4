"""Tokenizers: loading them, comparing them, and turning prompts into tokens."""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any

from mcsd_jax import lazy
from mcsd_jax.checkpoints.files import TOKENIZER_FILES, CheckpointError, Files
from mcsd_jax.checkpoints.load import tokenizer_files
from mcsd_jax.models.transformer import Source
from mcsd_jax.pipeline.prompts import Prompt, is_conversation, require_content

Tokenizer = Any  # a transformers tokenizer


def pair_tokenizer(target: Source, draft: Source | None, given: Tokenizer | None = None) -> Tokenizer:
    """The tokenizer `given`, by name or as an object, or else the target's. It must be the draft's too."""
    if isinstance(given, str | os.PathLike):
        target, given = Source({}, name=str(given), location=Files.at(given).location), None
    tokenizer = load_tokenizer(target) if given is None else given
    if draft is not None and (drafts := find_tokenizer(draft)) is not None:
        check_same_vocabulary(tokenizer, drafts, target.name, draft.name)
    return tokenizer


def load_tokenizer(source: Source) -> Tokenizer:
    if (tokenizer := find_tokenizer(source)) is None:
        raise CheckpointError(f"cannot find a tokenizer for {source.name}; name one with tokenizer= or --tokenizer")
    return tokenizer


def find_tokenizer(source: Source) -> Tokenizer | None:
    files = tokenizer_files(source)
    # Given a config alone, transformers would make up an empty tokenizer.
    if files is None or not any(map(files.find, TOKENIZER_FILES)):
        return None
    auto_tokenizer = lazy.transformers().AutoTokenizer
    try:
        return auto_tokenizer.from_pretrained(files.location, revision=files.revision, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        cause = " ".join(str(error).split())
        raise CheckpointError(f"cannot load the tokenizer of {source.name}: {cause}") from error


def check_same_vocabulary(target: Tokenizer, draft: Tokenizer, target_name: str, draft_name: str) -> None:
    """Raise if an id is different text to the two models. Added tokens may differ, as in a chat model and its base."""
    ours, theirs = _all_tokens(target), _all_tokens(draft)
    for token_id in sorted(_ordinary_tokens(target).keys() | _ordinary_tokens(draft).keys()):
        if (mine := ours.get(token_id)) != (other := theirs.get(token_id)):
            raise ValueError(
                f"{target_name} and {draft_name} have different tokenizers: id {token_id} is {mine!r} in the first "
                f"and {other!r} in the second; choose a draft with the target's tokenizer"
            )


def vocabulary_digest(tokenizer: Tokenizer) -> str:
    """Identifies a vocabulary, leaving out added tokens."""
    return hashlib.sha256(json.dumps(sorted(_ordinary_tokens(tokenizer).items())).encode()).hexdigest()[:16]


def encode(tokenizer: Tokenizer, prompt: Prompt, *, chat: bool = True) -> list[int]:
    """A prompt's tokens, in the chat template if there is one and `chat` is set."""
    use_template = chat and bool(getattr(tokenizer, "chat_template", None))
    require_content(prompt)
    if isinstance(prompt, str):
        if not use_template:
            return _tokenize(tokenizer, prompt, special=True)
        prompt = [{"role": "user", "content": prompt}]
    if not is_conversation(prompt):
        raise TypeError(
            f"a prompt must be a string, or a list of messages with 'role' and 'content'; got {prompt!r:.80}"
        )
    if not use_template:
        raise ValueError("chat messages need a chat template, and it is absent or turned off; pass a string")
    from jinja2 import TemplateError

    try:
        text = tokenizer.apply_chat_template(list(prompt), tokenize=False, add_generation_prompt=True)
    except (TemplateError, TypeError) as error:  # the second if it joins content that is not text
        raise ValueError(f"the chat template refuses these messages: {error}") from None
    return _tokenize(tokenizer, text, special=False)  # the template has written them


def decode(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Sequence[int]) -> str:
    """The text that `tokens` add to the prompt. Decoded alone, some tokenizers would drop its first space."""

    def text(ids: Sequence[int]) -> str:
        return tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    before, joined = text(prompt[-4:]), text([*prompt[-4:], *tokens])
    return joined.removeprefix(before) if joined.startswith(before) else text(tokens)


def _tokenize(tokenizer: Tokenizer, text: str, *, special: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None
    return tokenizer.encode(text, add_special_tokens=special, verbose=False)


def _all_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    return {token_id: token for token, token_id in tokenizer.get_vocab().items()}


def _ordinary_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    added = tokenizer.added_tokens_decoder.keys()
    return {token_id: token for token_id, token in _all_tokens(tokenizer).items() if token_id not in added}
