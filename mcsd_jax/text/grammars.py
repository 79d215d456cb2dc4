"""Schemas, regular expressions, choices and grammars, compiled by `llguidance`."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance

from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.system.errors import InputError, InputTypeError, one_line
from mcsd_jax.text.markup import thinking_markup

KINDS = ("schema", "regex", "choices", "grammar")

# Fixed spacing ends runs of whitespace, and forces more tokens. A schema may ask for another under `x-guidance`.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NEVER_LOOSENED: Any = {"lenient": False, "coerce_one_of": False}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Grammar:
    """A compiled constraint, which many answers may share.

    Attributes:
        given: the setting that it was made from, as JSON.
        matcher: the parser before its first token. It is only ever copied.
        eos_ids: the tokens that may end an answer once the grammar is complete.
    """

    given: Mapping[str, Any]
    matcher: llguidance.LLMatcher
    eos_ids: tuple[int, ...]
    compiler: "GrammarCompiler"


@dataclasses.dataclass(frozen=True, eq=False)
class GrammarCompiler:
    """Compiles constraints for one model, whose usual end tokens are `eos_ids`."""

    tokenizer: Tokenizer
    vocab_size: int
    eos_ids: tuple[int, ...]

    @functools.cached_property
    def vocabulary(self) -> llguidance.LLTokenizer:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise InputError("a constraint needs a tokenizer of the `tokenizers` library; this one is of another kind")
        description = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        size = max(self.vocab_size, len(self.tokenizer))
        try:
            return llguidance.LLTokenizer(json.dumps(description), n_vocab=size, eos_token=list(self.eos_ids) or None)
        except ValueError as error:
            raise InputError(f"constraints cannot be enforced with this tokenizer: {one_line(error)}") from None

    @functools.cached_property
    def thinking_marks(self) -> tuple[int, int] | None:
        """The tokens that open and close a model's thinking, if it has them."""
        if (markup := thinking_markup(str(self.tokenizer.chat_template))) is None:
            return None
        added = self.tokenizer.get_added_vocab()
        # Gemma opens the block with a special token and a word.
        opener = next((token for token in added if markup.opener.startswith(token)), None)
        return (added[opener], added[markup.closer]) if opener and markup.closer in added else None

    def compile(self, settings: Mapping[str, Any], eos_ids: Sequence[int]) -> Grammar | None:
        """Returns the constraint among a request's `settings`, if there is one. Raises unless it can be enforced."""
        if not (kinds := [kind for kind in KINDS if kind in settings]):
            return None
        if len(kinds) > 1:
            raise InputError(f"a request takes one constraint, but it has {' and '.join(kinds)}")
        if not eos_ids:
            raise InputError(f"{kinds[0]} needs an end token, to end the answer once it is complete; give eos_ids")
        given, text = _as_grammar(kinds[0], settings[kinds[0]])
        matcher = llguidance.LLMatcher(self.vocabulary, text, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Some faults show only in the first mask.
        if matcher.is_error():
            raise InputError(f"the {kinds[0]} cannot be enforced: {' '.join(matcher.get_error().split()):.400}")
        return Grammar({kinds[0]: given}, matcher, tuple(eos_ids), self)


def _as_grammar(kind: str, given: Any) -> tuple[Any, str]:
    """Returns a constraint as JSON, and in the form that `llguidance` compiles."""
    if kind == "schema":
        given = given.model_json_schema() if hasattr(given, "model_json_schema") else given
        if not isinstance(given, Mapping):
            raise InputTypeError(f"schema must be a JSON schema as a dict, or a pydantic model; got {given!r:.80}")
        try:
            text = json.dumps(dict(given), allow_nan=False)
            return json.loads(text), llguidance.LLMatcher.grammar_from_json_schema(text, _JSON_STYLE, _NEVER_LOOSENED)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the schema cannot be read as JSON: {one_line(error)}") from None
    if kind == "choices":
        if not isinstance(given, list | tuple) or not given or not all(isinstance(each, str) for each in given):
            raise InputTypeError(f"choices must be a list of one or more strings, got {given!r:.80}")
        literals = (json.dumps(each, ensure_ascii=False) for each in given)
        return list(given), _as_grammar("grammar", f"start: CHOICE\nCHOICE: {' | '.join(literals)}")[1]
    if not isinstance(given, str):
        raise InputTypeError(f"{kind} must be a string, got {given!r:.80}")
    try:
        build = llguidance.LLMatcher.grammar_from_regex if kind == "regex" else llguidance.LLMatcher.grammar_from_lark
        return given, build(given)
    except UnicodeEncodeError:
        raise InputError("the constraint is not valid Unicode") from None
