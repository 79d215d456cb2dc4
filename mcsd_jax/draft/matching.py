"""The search that look-up and suffix drafts share: finding earlier places where a text's last few tokens occur."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

GAP = -1  # A gap stands between two texts, and wherever there is no token.
# At most this many of a text's last tokens are compared with earlier text.
CONTEXT = 32

# Each row describes one place in earlier text: first the token there, which is a candidate to propose, and then the
# tokens before it, nearest first.
Matches = Int[Array, "matches 1+context"]


def context_of(text: Int[Array, "width"], length: Int[Array, ""]) -> Int[Array, "context"]:
    """Returns the last tokens of a text in reverse order, which is the pattern to search for."""
    return matches_at(text, length[None])[0, 1:]


def match_scores(
    text: Int[Array, "width"], length: Int[Array, ""], context: Int[Array, "context"]
) -> Float[Array, "width"]:
    """Returns, for each position in `text`, the length of the match between the tokens before it and `context`.

    `context` is the pattern to search for, last token first. A fraction under 0.5 is added, which grows with the
    position, so that the latest of equally long matches scores highest.
    """
    width = len(text)
    places = jnp.arange(width)
    padded = jnp.pad(text, (len(context), 0), constant_values=GAP)
    still_matches = places < length
    scores = places.astype(jnp.float32) / (2 * width)
    for back in range(len(context)):
        earlier = padded[len(context) - 1 - back :][:width]
        still_matches &= earlier == context[back]
        scores += still_matches
    return scores


def longest_matches(
    text: Int[Array, "width"], length: Int[Array, ""], context: Int[Array, "context"], count: int
) -> Matches:
    """Returns the `count` longest matches of `context` in the first `length` tokens of `text`."""
    text = jnp.pad(text, (0, max(count - len(text), 0)))
    _, places = jax.lax.top_k(match_scores(text, length, context), count)
    return matches_at(jnp.where(jnp.arange(len(text)) < length, text, GAP), places)


def matches_at(tokens: Int[Array, "width"], places: Int[Array, "matches"]) -> Matches:
    """Returns a row for each index in `places`: the token there, and then the tokens before it, nearest first."""
    indices = places[:, None] - jnp.arange(1 + CONTEXT)
    return jnp.where(indices >= 0, jnp.take(tokens, indices, mode="clip"), GAP)
