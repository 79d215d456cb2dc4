"""Text from tokens, against the UTF-8 decoding of the bytes that the tokens stand for."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcsd_jax.text.transcript import Spelling, Transcript
from tests import logged, tiny

CHARACTERS = st.sampled_from("ok \né鳥猫😀\ufffd").map(str.encode)
# Whole characters, with stray bytes among them.
DATA = st.lists(CHARACTERS | st.binary(max_size=1), max_size=12).map(b"".join)


@functools.cache
def vocabulary(kind):
    """A spelling, and each token's bytes. A special token has none."""
    if kind == "byte-fallback":
        tokenizer, words = tiny.byte_fallback_tokenizer(), ["▁", "ok", "▁ok", "鳥"]
        names = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)} | {"<s>": b""}
        names |= {word: word.replace("▁", " ").encode() for word in words}
    else:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        tokenizer = tiny.tokenizer()
        names = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()} | {
            "<start>": b""
        }
    return Spelling(tokenizer), {
        tokenizer.convert_tokens_to_ids(name): data for name, data in names.items()
    }


@pytest.mark.parametrize("kind", ["byte-fallback", "byte-level"])
@settings(max_examples=300)
@given(
    text=DATA, stop=st.lists(st.text("ok é猫", min_size=1, max_size=3), max_size=2), data=st.data()
)
def test_any_ids_cut_anywhere_stream_to_their_text_and_whole_characters_survive(
    kind, text, stop, data
):
    (spelling, meanings), tokens, rest = vocabulary(kind), [], text
    while rest:
        tokens.append(
            data.draw(
                st.sampled_from(
                    [token for token, part in meanings.items() if rest.startswith(part)]
                )
            )
        )
        rest = rest.removeprefix(meanings[tokens[-1]])
    cut = data.draw(st.integers(0, len(tokens)))
    prompt, shown = [token for token in tokens[:cut] if meanings[token]], ""
    transcript = Transcript(spelling, prompt, stop)
    for token in tokens[cut:]:
        transcript.add(token)
        if data.draw(st.booleans()):  # a round ends
            shown += "".join(piece for piece, _ in transcript.take())
    transcript.close()
    assert shown + "".join(piece for piece, _ in transcript.take()) == transcript.text

    def whole_characters(tokens):
        return b"".join(map(meanings.get, tokens)).decode(errors="ignore")

    def new_text(count):
        return b"".join(map(meanings.get, tokens[:count])).decode(errors="replace")

    expected = whole_characters(tokens).removeprefix(whole_characters(prompt)).replace("\ufffd", "")
    got = transcript.text.replace("\ufffd", "")
    assert expected.startswith(got) if transcript.stopped else got == expected
    if not prompt:
        assert transcript.stopped == any(each in new_text(None) for each in stop)
        read = new_text(cut + transcript.tokens)
        assert (
            transcript.text
            == read[: min((read.index(each) for each in stop if each in read), default=None)]
        )


@pytest.mark.slow
def test_work_follows_the_length_of_the_answer(monkeypatch):
    tokenizer, decoded = tiny.tokenizer(), []
    tokens, decode = tokenizer.encode("a€"), tokenizer.decode
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, **options: decoded.extend(ids) or decode(ids, **options)
    )
    answer = tiny.reciting([*tokens, tokens[0]], tokenizer).generate(
        tokens, max_new_tokens=590, stop="b", tree="1x1"
    )
    assert answer.text.startswith("a€" * 147) and len(decoded) < 590


def test_many_long_stop_strings_cost_a_token_few_more_calls_than_one():
    tokenizer = tiny.tokenizer()
    spelling = Spelling(tokenizer)
    tokens = tokenizer.encode("The rain in Spain stays mainly in the plain. " * 20)

    def calls(stop):
        transcript = Transcript(spelling, [], stop)
        with logged.python_calls() as events:
            for token in tokens:
                transcript.add(token)
                list(transcript.take())
        return len(events)

    calls([])  # This fills the cache of spellings.
    assert calls([letter + "#" * 255 for letter in "abcdefghijklmnop"]) < 2 * calls(["#"])
