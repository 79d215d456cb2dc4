"""The arguments of `lm-eval`'s `hf` model that choose what is loaded. Each is followed as `hf` does, or refused."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mcsd_jax.loading.adapters import Adapter
from mcsd_jax.loading.files import Files
from mcsd_jax.loading.load import Checkpoint
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.models.source import Source
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.planning.planner import PLAN_SETTINGS
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.vocabulary import pair_tokenizer

_SPECULATION = {*PLAN_SETTINGS, "plan", "prefix_cache"}
# These arguments are accepted and ignored, since they only say where and how fast PyTorch runs. `lm-eval` passes the
# first two to every model.
_WITHOUT_EFFECT = (
    "device",
    "max_batch_size",
    "logits_cache",
    "max_memory_per_gpu",
    "max_cpu_memory",
    "offload_folder",
)
_ON_A_MESH = "give McsdLM a Pipeline on a mesh"
_QUANTISED = "leave it out, since a quantised checkpoint is recognised by itself"
# We support these arguments of `lm-eval`'s `hf` model only at fixed values. Each maps to the values that we accept, and
# to the advice that the error gives for any other.
_FIXED = {
    "backend": (("default", "causal"), "only causal models are supported"),
    "subfolder": (("",), "download that folder, and give it as pretrained"),
    "gguf_file": ((), "give the file as pretrained, by its path or as owner/repository:TYPE"),
    "delta": ((), "add the delta to the weights, and give the result as pretrained"),
    "autogptq": ((False,), _QUANTISED),
    "gptqmodel": ((False,), _QUANTISED),
    "parallelize": ((False,), _ON_A_MESH),
    "tp_plan": ((), _ON_A_MESH),
    "truncation": ((False,), "a long text always loses its start, so set max_length"),
    "use_fast_tokenizer": ((True,), "load the tokenizer yourself, and give it as tokenizer"),
    "softmax_dtype": (("float32", "float"), "the softmax is always in float32"),
    "mixed_precision_dtype": ((), "set dtype"),
}


def speculation_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the speculation settings among the model's arguments, and raises if any other is unsupported."""
    for name, value in arguments.items():
        if name in _FIXED:
            followed, remedy = _FIXED[name]
            if value is not None and value not in followed:
                raise InputError(f"the mcsd model cannot follow {name}={value!r:.60}; {remedy}")
        elif name not in _SPECULATION and name not in _WITHOUT_EFFECT:
            raise InputError(
                f"the mcsd model has no argument {name}; leave it out, or use the hf model"
            )
    return {name: value for name, value in arguments.items() if name in _SPECULATION}


def load_pipeline(
    pretrained: str,
    draft: str | None,
    *,
    dtype: str,
    tokenizer: Tokenizer | str | None,
    revision: str | None,
    peft: str | None,
    trust_remote_code: bool,
) -> Pipeline:
    """Loads what `lm-eval`'s `hf` model would. As there, `revision` applies to the model, a named tokenizer and the
    adapter.
    """
    checkpoint = Checkpoint.open(pretrained, revision)
    # `lm-eval` also sets `trust_remote_code` for data sets, so we refuse it only if the model has remote code to run.
    if trust_remote_code and checkpoint.source.config.get("auto_map"):
        raise InputError(
            f"trust_remote_code asks for the code that comes with {pretrained}, which is never run; leave it out to "
            "use our own code for its family"
        )
    source = checkpoint.source
    if isinstance(tokenizer, str) and revision is not None:
        files = Files.at(tokenizer, revision)
        source = Source({}, name=tokenizer, location=files.location, revision=files.revision)
        tokenizer = None
    tokenizer = pair_tokenizer(source, None, tokenizer)
    if peft is not None:
        checkpoint = _with_adapter(checkpoint, Files.at(peft, revision), len(tokenizer))
    return Pipeline.from_pretrained(checkpoint, draft, dtype=dtype, tokenizer=tokenizer)


def _with_adapter(base: Checkpoint, files: Files, tokens: int) -> Checkpoint:
    if (adapter := Adapter.find(files)) is None:
        raise InputError(
            f"peft={files.location} has no adapter_config.json; name an adapter that PEFT saved"
        )
    remedy = "give the adapter as pretrained, which loads the base that it names"
    if base.stored is not None or base.adapter is not None:
        raise InputError(
            f"peft needs a base in safetensors files, and {base.source.name} is not one; {remedy}"
        )
    if (rows := base.architecture.vocab_size) != tokens:
        raise InputError(
            f"with peft, the hf model would resize the model's {rows} embeddings to the tokenizer's {tokens}; {remedy}"
        )
    return dataclasses.replace(base, adapter=adapter)
