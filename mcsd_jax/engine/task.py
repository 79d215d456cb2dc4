"""A request that is ready to decode."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.text.chat import Chat
from mcsd_jax.text.grammars import Grammar
from mcsd_jax.text.reply import ReplyFormat
from mcsd_jax.text.request import Request


class Task(NamedTuple):
    """A request whose settings are checked and complete, and whose prompt is tokenised. `Resolver` makes it.

    Attributes:
        request: the checked settings, with their declared defaults and without the prompt. Tasks that were given the
            same values share this object. A new setting is read from here, and needs no field of its own below.
        tokens: the prompt's token ids.
        seed, key_number: the task's random key is the seed's key folded with this number, so that the answers of one
            call differ although they share a seed.
        chat: how the prompt is put in the chat template.
        sampling, draft_sampling: the target's and the drafter's sampling settings, each for a batch of one row.
        format: the markup with which the model writes its thinking and its tool calls.
        grammar: the compiled constraint on the answer, if there is one.
        min_constrained_tokens: `min_new_tokens` for a task with a grammar. The answer may still end sooner where the
            grammar allows nothing but the end token.
        reported: the settings as results files and reports hold them.
    """

    request: Request
    prompt: Prompt
    tokens: list[int]
    seed: int
    key_number: int
    chat: Chat
    max_new_tokens: int
    sampling: Sampling
    draft_sampling: Sampling
    stop: tuple[str, ...]
    eos_ids: tuple[int, ...]
    format: ReplyFormat
    grammar: Grammar | None
    min_constrained_tokens: int
    top_logprobs: int
    reported: Mapping[str, Any]
