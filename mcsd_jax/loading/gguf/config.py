"""From a GGUF file's metadata to the config that `transformers` would have for the model."""

from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.loading.gguf.architectures import ARCHITECTURES, Config
from mcsd_jax.loading.gguf.file import GGUF
from mcsd_jax.loading.gguf.keys import Hyperparameters, shortest_decimal, unsupported_key
from mcsd_jax.loading.gguf.ollama import with_standard_keys
from mcsd_jax.loading.gguf.special_tokens import end_ids, token_id

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_OTHER_SAMPLERS = ("general.sampling.mirostat", "general.sampling.xtc_probability")


def check_architecture(file: GGUF) -> None:
    if (kind := file.get("general.type", "model")) != "model":
        raise CheckpointError(
            f"{file.path} holds an {kind}, and no language model; give a model's file"
        )
    if file.architecture not in ARCHITECTURES:
        raise CheckpointError(
            f"{file.path} has the architecture {file.architecture!r}, which is not supported; "
            f"these are: {', '.join(ARCHITECTURES)}"
        )


def config_of(file: GGUF) -> Config:
    check_architecture(file)
    if "token_embd.weight" not in file.tensors:
        raise CheckpointError(f"{file.path} has no tensor 'token_embd.weight'; is it complete?")
    try:
        keys = Hyperparameters(with_standard_keys(file))
        _check_sizes(keys)
        config = {
            "vocab_size": file.tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in file.tensors,
            "bos_token_id": token_id(file, "bos"),
            "eos_token_id": end_ids(file) or None,
            "pad_token_id": None,
            **ARCHITECTURES[file.architecture](keys),
        }
    except CheckpointError:
        raise
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise CheckpointError(
            f"{file.path} has metadata that do not fit its architecture ({error})"
        ) from None
    if not keys.get("attention.causal", True):
        config["is_causal"] = False
    keys.refuse_unread()
    return config


def generation_config_of(file: GGUF) -> Config:
    """Returns the sampling defaults that llama.cpp's converter copied from `generation_config.json`."""
    for name in _OTHER_SAMPLERS:
        if file.get(name, 0):
            raise unsupported_key(file, name)
    given = {
        ours: file.get(f"general.sampling.{theirs}", None) for theirs, ours in _SAMPLING.items()
    }
    settings = {name: shortest_decimal(value) for name, value in given.items() if value is not None}
    # Our repetition penalty looks at the whole text, which llama.cpp writes as a window of -1. We support no other
    # window.
    window = "general.sampling.penalty_last_n"
    if settings.get("repetition_penalty", 1) != 1 and file.get(window, -1) != -1:
        raise unsupported_key(file, window)
    if settings.get("temperature"):
        settings["do_sample"] = True
    if suppressed := file.get("tokenizer.ggml.suppress_tokens", None):
        settings["suppress_tokens"] = suppressed
    return settings


def _check_sizes(keys: Hyperparameters) -> None:
    """Raises if a size in the metadata is too large to match any of the file's tensors. Building such a model could
    exhaust the memory.
    """
    tensors = keys.file.tensors
    largest = max(len(tensors), *(max(each.shape) for each in tensors.values()))
    for key in (
        "block_count",
        "embedding_length",
        "attention.key_length",
        "attention.key_length_swa",
    ):
        size = keys.file.get(f"{keys.file.architecture}.{key}", 0)
        if not isinstance(size, int) or size > largest:
            raise CheckpointError(
                f"{keys.file.path} is damaged: its tensors cannot have the {key} {size!r:.40}"
            )
