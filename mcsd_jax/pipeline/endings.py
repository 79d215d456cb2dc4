"""From the contexts and endings that `Pipeline.score` is given, to the texts that are scored."""

from collections.abc import Iterable, Sequence

import numpy as np

from mcsd_jax.core.prompts import Prompt, is_token_ids
from mcsd_jax.engine.resolver import Resolver
from mcsd_jax.engine.sharing import shared_length
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.text.chat import Chat, as_plain

Ending = str | Sequence[int]


def as_endings(given: object) -> tuple[list[Ending], bool]:
    """Returns a list of endings, and whether `given` was a single one."""
    given = as_plain(given)
    items = (
        [as_plain(item) for item in given]
        if isinstance(given, Iterable) and not isinstance(given, str)
        else given
    )
    is_single = not isinstance(items, list) or is_token_ids(items)
    endings = [items] if is_single else items
    for ending in endings:
        if not (ending and isinstance(ending, str)) and not is_token_ids(ending):
            raise InputTypeError(
                f"an ending must be text or token ids, and not empty; got {ending!r:.80}"
            )
    return endings, is_single


def joined(
    resolver: Resolver, chat: Chat, context: Prompt, ending: Ending, name: str
) -> tuple[list[int], int]:
    """Returns the tokens of a context with its ending, and the index of the ending's first token.

    Text is tokenised as a whole, as the model would have met it, so a token may span the join. The ending starts at the
    first token that the context alone does not have.
    """
    try:
        own = chat.encode(context, ending="")
        if isinstance(ending, str) and not is_token_ids(context):
            tokens = chat.encode(context, ending=ending)
        else:
            tokens = own + (
                chat.tokenize(ending, special=False) if isinstance(ending, str) else list(ending)
            )
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if (start := shared_length(np.array(own), np.array(tokens))) == len(tokens):
        raise InputError(f"{name}: the ending adds no token to its context")
    # Nothing would predict the first token, so the text gets the one that begins a document.
    if start == 0:
        tokenizer = resolver.tokenizer
        first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        if first is None:
            raise InputError(
                f"{name}: no token comes before the ending, and the tokenizer has none to begin with"
            )
        tokens = [first, *tokens]
        start = 1
    return resolver.checked_tokens(tokens, name), start
