"""Finding the end-of-sequence tokens that a model's tokenizer or chat template uses, and that its config may not
list.
"""

import copy
import dataclasses
from typing import TypeVar

from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.models.source import GENERATION
from mcsd_jax.models.transformer import Transformer

AnyModel = TypeVar("AnyModel")

_ANSWER = "zq7mark"  # This stands for an answer's text, to find what a template writes after it.
# This begins gpt-oss's final message. Some of its templates close that message with the token that also closes the
# reasoning, and stopping at that token would cut off the answer. So we take no end token from such a template.
_LAST_MESSAGE = "<|channel|>final<|message|>"


def end_tokens(tokenizer: Tokenizer) -> list[int]:
    """Returns the tokenizer's end token, and then the token with which its chat template ends the assistant's turn,
    such as `<|im_end|>`, if that is one of its added tokens.
    """
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _ANSWER}]
    try:
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=False)
    # We catch everything: there may be no chat template, and a template is a program that may fail in any way.
    except Exception:
        text = ""
    closing = "" if _LAST_MESSAGE + _ANSWER in text else text.partition(_ANSWER)[2].lstrip()
    added = {str(token): number for number, token in tokenizer.added_tokens_decoder.items()}
    longest = sorted((name for name in added if closing.startswith(name)), key=len)[-1:]
    return [
        token for token in (tokenizer.eos_token_id, *map(added.get, longest)) if token is not None
    ]


def with_end_tokens(model: AnyModel, tokenizer: Tokenizer) -> AnyModel:
    """Returns a model that shares the weights of `model`, and whose `eos_ids` include the tokenizer's `end_tokens`.

    The ids are also written into `source.config`, so that `from_params` and `save_model` keep them. If no id is new, or
    if `model` is not our `Transformer`, then `model` itself is returned.
    """
    if not isinstance(model, Transformer):
        return model
    named = (token for token in end_tokens(tokenizer) if 0 <= token < model.vocab_size)
    if not (new := [token for token in dict.fromkeys(named) if token not in model.eos_ids]):
        return model
    source = model.source
    ends = {"eos_token_id": [*model.eos_ids, *new]}
    if source.generation_config:
        generation = {**source.generation_config, **ends}
        source = dataclasses.replace(
            source, config={**source.config, GENERATION: generation}, generation_config=generation
        )
    # An older checkpoint keeps its sampling defaults in `config.json`. Creating a generation config would hide those.
    else:
        source = dataclasses.replace(source, config={**source.config, **ends})
    extended = copy.copy(model)
    extended.source = source
    extended.eos_ids = source.eos_ids
    return extended
