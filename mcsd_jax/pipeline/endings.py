"""From the contexts and endings that `Pipeline.score` is given, to the texts that are scored."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mcsd_jax.core.prompts import Prompt, is_token_ids
from mcsd_jax.engine.resolver import Resolver
from mcsd_jax.engine.sharing import shared_length
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.text.chat import Chat, as_plain, as_prompts

Ending = str | Sequence[int]


def as_endings(given: object) -> tuple[list[Ending], bool]:
    """Returns the continuations for `Pipeline.score` as a list, and whether `given` was a single one."""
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


def scored_texts(
    resolver: Resolver,
    contexts: Prompt | Sequence[Prompt],
    endings: Ending | Sequence[Ending],
    chat_settings: Mapping[str, Any],
    name: str,
) -> list[tuple[list[int], int]]:
    """Returns, for each context and its ending, their tokens and the index at which the ending starts.

    A single context is paired with every ending, and a single ending with every context.
    """
    context_list, is_one_context = as_prompts(contexts)
    ending_list, is_one_ending = as_endings(endings)
    count = len(ending_list) if is_one_context else len(context_list)
    if not is_one_ending and len(ending_list) != count:
        raise InputError(
            f"score needs an ending for each of the {count} contexts, got {len(ending_list)}"
        )
    chats = []
    for context in context_list:
        uses_template = chat_settings.get("chat") or not isinstance(context, str)
        chats.append(resolver.chat_of({**chat_settings, "chat": uses_template}))
    texts = []
    for index in range(count):
        place = 0 if is_one_context else index
        ending = ending_list[0 if is_one_ending else index]
        texts.append(
            joined(resolver, chats[place], context_list[place], ending, f"{name} {index + 1}")
        )
    return texts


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
    start = shared_length(np.array(own), np.array(tokens))
    if start == len(tokens):
        raise InputError(f"{name}: the ending adds no token to its context")
    # With an empty context no logits would predict the ending's first token, so the text gets a BOS token.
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
