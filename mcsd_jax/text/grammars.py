"""Schemas, regular expressions, choices and grammars, compiled by `llguidance`."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.system.errors import InputError, InputTypeError, one_line
from mcsd_jax.system.once import once
from mcsd_jax.text.grammar_pool import GrammarPool, Source
from mcsd_jax.text.matcher import Matcher
from mcsd_jax.text.parser_process import ParserProcess, RefusedError
from mcsd_jax.text.schemas import as_json_schema, is_best_effort, prepared_schema, simpler_schemas

KINDS = ("schema", "regex", "choices", "grammar")

# This finds each `%json` directive of a Lark grammar. It also matches comments, strings and regexes, so that a `%json`
# inside one of those is skipped.
_LARK_PART = re.compile(
    r'(?:#|//).*|"(?:\\.|[^"\\])*+"?|/(?:\\.|[^/\\])*+/?|(?P<json>%json\s*)(?=\{)'
)


@dataclasses.dataclass(frozen=True, eq=False)
class Grammar:
    """A compiled constraint, which many answers may share.

    Attributes:
        given: the setting that it was made from, as JSON.
        source: what llguidance has compiled.
        eos_ids: the tokens that may end an answer once the grammar is complete.
        pinned: the child process that holds the grammar, if it was slow to compile. This reference keeps it alive after
            the cache evicts it, which saves compiling it again.
    """

    given: Mapping[str, Any]
    source: Source
    eos_ids: tuple[int, ...]
    compiler: "GrammarCompiler"
    pinned: ParserProcess | None

    @property
    def matcher(self) -> Matcher:
        """A new parser for one answer, before its first token."""
        return Matcher(self.compiler.vocabulary, self.source)


@dataclasses.dataclass(frozen=True, eq=False)
class GrammarCompiler:
    """Compiles constraints for one model, whose usual end tokens are `eos_ids`."""

    tokenizer: Tokenizer
    vocab_size: int
    eos_ids: tuple[int, ...]

    @once
    def vocabulary(self) -> GrammarPool:
        """The `GrammarPool` that holds llguidance's copy of the tokenizer, and the grammars compiled for it."""
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise InputError(
                "a constraint needs a tokenizer of the `tokenizers` library; this one is of another kind"
            )
        description = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {
            "padding": None,
            "truncation": None,
        }
        size = max(self.vocab_size, len(self.tokenizer))
        try:
            return GrammarPool(json.dumps(description), size, list(self.eos_ids) or None)
        except RefusedError as error:
            raise InputError(
                f"constraints cannot be enforced with this tokenizer: {one_line(error)}"
            ) from None

    def compile(self, settings: Mapping[str, Any], eos_ids: Sequence[int]) -> Grammar | None:
        """Returns the constraint among a request's `settings`, if there is one. Raises unless it can be enforced."""
        kinds = [kind for kind in KINDS if kind in settings]
        if not kinds:
            return None
        if len(kinds) > 1:
            raise InputError(f"a request takes one constraint, but it has {' and '.join(kinds)}")
        if not eos_ids:
            raise InputError(
                f"{kinds[0]} needs an end token, to end the answer once it is complete; give eos_ids"
            )
        given, source = _as_source(kinds[0], settings[kinds[0]])
        try:
            source = self._compiled(source)
            return Grammar(
                {kinds[0]: given}, source, tuple(eos_ids), self, self.vocabulary.pinned(source)
            )
        except UnicodeEncodeError:
            raise InputError("the constraint is not valid Unicode") from None
        except RefusedError as error:
            raise InputError(f"the {kinds[0]} cannot be enforced: {error!s:.400}") from None

    def _compiled(self, source: Source) -> Source:
        """Compiles a grammar, and returns the source that compiled.

        If it fails, the schemas of tools that are not `strict` are replaced with simpler ones, and it is tried
        again.
        """
        try:
            self.vocabulary.compiled(source)
            return source
        except RefusedError:
            if source.kind != "grammar":
                raise
        simpler = Source(
            "grammar", _with_schemas(source.text, self._first_that_compiles, only=is_best_effort)
        )
        with contextlib.suppress(RefusedError):
            self.vocabulary.compiled(simpler)
            return simpler
        # Schemas that each compile alone may be too costly together. As a last resort, each non-strict schema is
        # reduced to any object or any JSON.
        text = _with_schemas(
            source.text, lambda schema: simpler_schemas(schema)[-1], only=is_best_effort
        )
        simplest = Source("grammar", text)
        self.vocabulary.compiled(simplest)
        return simplest

    def _first_that_compiles(self, schema: dict[str, Any]) -> dict[str, Any]:
        *candidates, simplest = schema, *simpler_schemas(schema)
        for candidate in candidates:
            with contextlib.suppress(RefusedError):
                self.vocabulary.compiled(Source("schema", json.dumps(candidate)), quick_only=True)
                return candidate
        return simplest


def _as_source(kind: str, given: Any) -> tuple[Any, Source]:
    """Returns a constraint twice: as JSON, for `Grammar.given`, and as the `Source` that llguidance compiles."""
    if kind == "schema":
        given = as_json_schema(given)
        source = Source("schema", json.dumps(prepared_schema(given)))
        return json.loads(json.dumps(dict(given))), source
    if kind == "choices":
        if (
            not isinstance(given, list | tuple)
            or not given
            or not all(isinstance(each, str) for each in given)
        ):
            raise InputTypeError(
                f"choices must be a list of one or more strings, got {given!r:.80}"
            )
        literals = (json.dumps(each, ensure_ascii=False) for each in given)
        return list(given), Source("grammar", f"start: CHOICE\nCHOICE: {' | '.join(literals)}")
    if not isinstance(given, str):
        raise InputTypeError(f"{kind} must be a string, got {given!r:.80}")
    if kind == "regex":
        return given, Source("regex", given)
    prepared = _with_schemas(given, prepared_schema, only=lambda schema: not is_best_effort(schema))
    return given, Source("grammar", prepared)


def _with_schemas(
    lark: str,
    change: Callable[[dict[str, Any]], dict[str, Any]],
    *,
    only: Callable[[dict[str, Any]], bool],
) -> str:
    """Returns a Lark grammar with `change` applied to those of its `%json` schemas that `only` picks."""
    pieces = []
    position = 0
    while match := _LARK_PART.search(lark, position):
        pieces.append(lark[position : match.end()])
        position = match.end()
        if match["json"]:
            try:
                schema, position = json.JSONDecoder().raw_decode(lark, position)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"a schema in the grammar cannot be read as JSON: {one_line(error)}"
                ) from None
            pieces.append(json.dumps(change(schema) if only(schema) else schema))
    return "".join(pieces) + lark[position:]
