"""The grammar, in llguidance's Lark, that makes a model call a tool in its own markup."""

import json
import re
from collections.abc import Mapping
from typing import Any

from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.text.markup import CallMarkup, Schemas

# White space is fixed, so that an answer cannot run on in it. These replace any options that a schema brings.
_JSON_OPTIONS = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


def call_grammar(
    tokenizer: Tokenizer,
    markup: CallMarkup,
    schemas: Schemas,
    *,
    required: bool,
    several: bool,
    content_schema: Mapping[str, Any] | None = None,
) -> str:
    """Returns a grammar under which each call names one of `schemas`, and has JSON arguments that follow it.

    Args:
        required: false also allows an answer with no call. That follows `content_schema`, if there is one.
        several: whether one call may follow another.
    """
    markers = markup.opener, markup.closer, *markup.inner
    added = {name: id for name, id in tokenizer.get_added_vocab().items() if name in markers}

    def written(text: str) -> str:
        """Returns the grammar for exactly this text, with each marker as its own token if it has one."""
        parts = re.split(f"({'|'.join(map(re.escape, added))})", text) if added else [text]
        return " ".join(f"<[{added[part]}]>" if part in added else json.dumps(part) for part in parts if part)

    rules = {f"arguments_{number}": _json(schema) for number, schema in enumerate(schemas.values())}
    heads = (written(markup.opener + markup.head.replace("NAME", name)) for name in schemas)
    tail = written(markup.tail + markup.closer)
    rules["call"] = " | ".join(f"{head} arguments_{number} {tail}" for number, head in enumerate(heads))
    rules["calls"] = 'call ("\\n"? call)*' if several and markup.repeats else "call"
    if required:
        answer = "calls"
    elif content_schema is not None:
        rules["content"], answer = _json(content_schema), "calls | content"
    else:
        rules["TEXT"] = _text_without(markup.opener) if markup.opener else r"/\s{0,4}[^\s{](?s:.*)/"
        answer = "TEXT | TEXT? calls" if markup.opener in added else "TEXT | calls"
    return "\n".join(f"{name}: {rule}" for name, rule in ({"start": answer} | rules).items())


def _json(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, **_JSON_OPTIONS})}"


def _text_without(marker: str) -> str:
    escaped = "".join(f"\\x{ord(letter):02x}" for letter in marker)
    return f"/(?s:.+)/ & ~/(?s:.*){escaped}(?s:.*)/"
