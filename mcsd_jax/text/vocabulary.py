"""The one tokenizer that a target and its draft share."""

import hashlib
import json
import os

from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.loading.tokenizers import (
    Tokenizer,
    find_tokenizer,
    find_vocabulary,
    source_of_tokenizer,
)
from mcsd_jax.models.source import Source
from mcsd_jax.system.errors import InputError


def pair_tokenizer(
    target: Source, draft: Source | None, given: Tokenizer | None = None
) -> Tokenizer:
    """Returns the `given` tokenizer, or else the target's, and raises if the draft's vocabulary differs from it."""
    if isinstance(given, str | os.PathLike):
        target = source_of_tokenizer(given)
        given = None
    tokenizer = find_tokenizer(target) if given is None else given
    if tokenizer is None:
        raise CheckpointError(
            f"cannot find a tokenizer for {target.name}; name one with tokenizer= or --tokenizer"
        )
    if draft is not None and (drafts := find_vocabulary(draft)) is not None:
        check_same_vocabulary(tokenizer, drafts, target.name, draft.name)
    return tokenizer


def check_same_vocabulary(
    target: Tokenizer, draft: Tokenizer, target_name: str, draft_name: str
) -> None:
    """Raises if an id means different text in the two tokenizers. Added tokens and padding tokens may differ."""
    ours = _ordinary_tokens(target)
    theirs = _ordinary_tokens(draft)
    added = target.added_tokens_decoder.keys() | draft.added_tokens_decoder.keys()
    for token_id in sorted((ours.keys() | theirs.keys()) - added):
        mine = ours.get(token_id)
        other = theirs.get(token_id)
        if mine != other and (_is_encodable(target, token_id) or _is_encodable(draft, token_id)):
            raise InputError(
                f"{target_name} and {draft_name} have different tokenizers: id {token_id} is {mine!r} in the first "
                f"and {other!r} in the second; choose a draft with the target's tokenizer, or pass "
                "translate_draft=True or --translate-draft"
            )


def vocabulary_digest(tokenizer: Tokenizer) -> str:
    """Returns a short hash of a vocabulary, without its added tokens."""
    return hashlib.sha256(
        json.dumps(sorted(_ordinary_tokens(tokenizer).items())).encode()
    ).hexdigest()[:16]


def _is_encodable(tokenizer: Tokenizer, token_id: int) -> bool:
    """Returns whether the token's own text encodes to it. That is not so for padding, such as `[PAD151665]`."""
    text = tokenizer.decode([token_id], clean_up_tokenization_spaces=False)
    return token_id in tokenizer.encode(text, add_special_tokens=False)


def _ordinary_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """Returns the vocabulary by id, without the added tokens."""
    added = tokenizer.added_tokens_decoder.keys()
    return {
        token_id: token
        for token, token_id in tokenizer.get_vocab().items()
        if token_id not in added
    }
