"""The tokens of a GGUF file that have a role, such as ending an answer.

A file's metadata can name only a few of them, so llama.cpp recognises the rest by their text. We use the same lists.
"""

from mcsd_jax.loading.gguf.file import GGUF

_END_TEXTS = (
    "</s>",
    "<EOT>",
    "_<EOT>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|calls|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<\uff5cend▁of▁sentence\uff5c>",
)
# A code model may end a fill-in-the-middle answer with a padding token, or a separator of repositories or files.
_CODE_END_TEXTS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


def token_id(file: GGUF, role: str) -> int | None:
    """Returns the token with a role such as "bos". An id outside the vocabulary counts as none, as in llama.cpp."""
    candidates = [file.get(f"tokenizer.ggml.{role}_token_id", None)]
    if file.get("tokenizer.ggml.model", None) == "llama":
        candidates.append(_SENTENCEPIECE_IDS.get(role))
    return next((token for token in candidates if _is_token(file, token)), None)


def end_ids(file: GGUF) -> list[int]:
    """Returns the tokens at which llama.cpp ends an answer, and those that Ollama lists. The file's own come first."""
    named = [token_id(file, role) for role in ("eos", "eot", "eom", *_CODE_END_TEXTS)]
    listed = file.get("tokenizer.ggml.eos_token_ids", [])
    ends = dict.fromkeys([*named, *listed, *ends_by_text(file).values()])
    return [token for token in ends if token is not None and _is_token(file, token)]


def ends_by_text(file: GGUF) -> dict[str, int]:
    """Returns the ids, by text, of the tokens that we recognise as end tokens by their text, such as `<|im_end|>`,
    whatever token type the file gives them.
    """
    texts = set(_END_TEXTS)
    for role, usual in _CODE_END_TEXTS.items():
        if token_id(file, role) is None:
            texts.update(usual)
    ends = {
        text: token
        for token, text in enumerate(file.get("tokenizer.ggml.tokens", ()))
        if text in texts
    }
    # In gpt-oss and similar models a turn has several messages, and `<|end|>` closes one message but not the turn.
    if ends.keys() & {"<|call|>", "<|calls|>"} and ends.keys() & {"<|return|>", "<|flush|>"}:
        ends.pop("<|end|>", None)
    # In Gemma 4's vocabulary, `</s>` is the HTML tag, and does not end an answer.
    if "<|tool_response>" in ends:
        ends.pop("</s>", None)
    return ends


def _is_token(file: GGUF, token: object) -> bool:
    return isinstance(token, int) and 0 <= token < file.vocab_size
