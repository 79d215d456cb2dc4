"""Matching a draft's tokens with a target's by their spelling, for a pair whose tokenizers differ."""

import os
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.translated import NO_COLUMN, TranslatedDraft, untranslated
from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.loading.tokenizers import Tokenizer, find_vocabulary, source_of_tokenizer
from mcsd_jax.models.protocol import Model, backbone, require_model
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.transcript import Spelling
from mcsd_jax.text.vocabulary import pair_tokenizer, vocabulary_digest

NEEDS_DRAFT_MODEL = (
    "translate_draft is for a draft model with a tokenizer of its own; name one, or leave it out"
)


def translate_draft(
    draft: Model,
    target: Model,
    *,
    tokenizer: Tokenizer | str | os.PathLike[str] | None = None,
    draft_tokenizer: Tokenizer | str | os.PathLike[str] | None = None,
) -> TranslatedDraft:
    """Adapts a draft model with another tokenizer to draft for `target`. The output stays exact, as with any draft.

    It proposes only tokens that both vocabularies spell alike. Where the text has any other token, the draft reads
    its own longest token with the same ending, such as "thesis" for " photosynthesis".

    Args:
        tokenizer, draft_tokenizer: a `transformers` tokenizer, or where to find one; by default each model's own.
    """
    if draft is None or isinstance(draft, Drafter):
        raise InputError(NEEDS_DRAFT_MODEL)
    require_model(draft, "draft")
    require_model(target, "target")
    draft = untranslated(draft)
    tokenizer = pair_tokenizer(backbone(target).source, None, tokenizer)
    draft_tokenizer = _tokenizer_of_draft(draft, draft_tokenizer)
    spellings = _spellings(tokenizer, target.vocab_size)
    draft_ids = _ids_by_spelling(_spellings(draft_tokenizer, draft.vocab_size))

    columns = np.full(target.vocab_size, NO_COLUMN, np.int32)
    for spelling, token in _ids_by_spelling(spellings).items():
        columns[token] = draft_ids.get(spelling, NO_COLUMN)
    if (columns == NO_COLUMN).all():
        names = " and ".join(backbone(model).source.name for model in (target, draft))
        raise InputError(
            f"{names} spell no token alike, so the draft could propose nothing; choose another draft"
        )

    unknown = draft_tokenizer.unk_token_id or draft_tokenizer.eos_token_id or 0
    inputs = np.full(target.vocab_size, unknown, np.int32)
    inputs[list(spellings)] = [
        _longest_ending(spelling, draft_ids, unknown) for spelling in spellings.values()
    ]
    # The two tokenizers' BOS and EOS tokens are matched by role, however differently they are spelt.
    for role in ("eos_token_id", "bos_token_id"):
        token = getattr(tokenizer, role)
        draft_token = getattr(draft_tokenizer, role)
        if token in spellings and draft_token is not None and columns[token] == NO_COLUMN:
            inputs[token] = draft_token
    return TranslatedDraft(
        draft, jnp.asarray(inputs), jnp.asarray(columns), vocabulary_digest(tokenizer)
    )


def _tokenizer_of_draft(
    draft: Model, given: Tokenizer | str | os.PathLike[str] | None
) -> Tokenizer:
    if not isinstance(given, str | os.PathLike | None):
        return given
    source = backbone(draft).source if given is None else source_of_tokenizer(given)
    if (found := find_vocabulary(source)) is None:
        raise CheckpointError(
            f"cannot find a tokenizer for {source.name}; name one with mcsd.translate_draft(draft_tokenizer=)"
        )
    return found


def _spellings(tokenizer: Tokenizer, vocab_size: int) -> dict[int, bytes]:
    """Returns the bytes that each token adds to a text, by id, with the tokens of longer names first.

    `_ids_by_spelling` relies on that order to break ties.
    """
    lengths = {
        token: len(name) for name, token in tokenizer.get_vocab().items() if token < vocab_size
    }
    return Spelling(tokenizer).of_many(
        sorted(sorted(lengths), key=lengths.__getitem__, reverse=True)
    )


def _ids_by_spelling(spellings: Mapping[int, bytes]) -> dict[bytes, int]:
    """Returns the token id for each spelling.

    Of tokens that are spelt alike, the last wins, which has the shortest name: "A", and not the byte token "<0x41>".
    """
    return {spelling: token for token, spelling in spellings.items() if spelling}


def _longest_ending(spelling: bytes, ids: Mapping[bytes, int], default: int) -> int:
    while spelling and spelling not in ids:
        spelling = spelling[1:]
    return ids.get(spelling, default)
