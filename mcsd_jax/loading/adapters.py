"""Loading LoRA adapters that PEFT saved. An adapter is merged into its base model's tensors while those are read."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from mcsd_jax.loading.files import ADAPTER_CONFIG, CheckpointError, Files, read_json
from mcsd_jax.loading.lora import with_bias, with_factors, with_magnitudes, with_rows
from mcsd_jax.loading.tensors import Tensor, open_tensors, stacked
from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families import FAMILIES
from mcsd_jax.models.layout import layout
from mcsd_jax.models.stored_names import OUTPUT_LAYER, of_text_model, with_fused_experts
from mcsd_jax.system.errors import InputError

# The keys of `adapter_config.json` that we accept: those that we implement, those whose effect is already in the stored
# tensors, and those that only training reads.
_KNOWN = re.compile(
    r"""peft_(type|version) | task_type | auto_mapping | base_model_name_or_path | revision | inference_mode
    | r | lora_(alpha|bias|dropout) | (rank|alpha|layers)_pattern | use_(rslora|dora) | bias | fan_in_fan_out
    | (target|exclude)_modules | target_parameters | layers_to_transform | modules_to_save | trainable_token_indices
    | ensure_weight_tying | (target_)?modules_to_tie | init_lora_weights | qalora_group_size | megatron_(config|core)
    | (loftq|eva|corda|astra|lora_ga|runtime)_config | unsloth_\w+""",
    re.VERBOSE,
)
# We refuse other initialisations, such as PiSSA: they also change the base's weights, which the adapter does not store.
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_FIRST_FACTOR = re.compile(r"(?P<wrapper>.+)\.lora_(A\.weight|(?P<embedding>embedding_A))")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save)(?=\.|$)")
_TABLE = re.compile(r"(.*\.)?(embed_(tokens|in|out)|wte|lm_head)\.weight")
# PEFT adapts these two stacks of the experts by nesting one wrapper in another, with the first as the inner one.
_EXPERT_STACKS = ("gate_up_proj", "down_proj")


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A PEFT adapter (LoRA or DoRA) whose settings have been read and checked, but not yet its weights."""

    files: Files
    settings: Mapping[str, Any]

    @classmethod
    def find(cls, files: Files) -> "Adapter | None":
        """Returns the adapter in `files`, or None if there is none. Raises if it turns on a setting that we do not
        know.
        """
        if (path := files.find(ADAPTER_CONFIG)) is None:
            return None
        settings = read_json(path)
        faults = []
        if settings.get("peft_type") != "LORA":
            faults.append("peft_type")
        if settings.get("init_lora_weights") not in _INITS_THAT_KEEP_THE_BASE:
            faults.append("init_lora_weights")
        faults += [name for name, value in settings.items() if value and not _KNOWN.fullmatch(name)]
        if faults:
            raise CheckpointError(
                f"{files.location} is an adapter with {faults[0]} {settings.get(faults[0])!r}, which is not "
                "supported; merge it with PEFT's merge_and_unload, and load the result"
            )
        return cls(files, settings)

    def base(self) -> Files:
        """Returns the base model's files: the adapter's own folder if that has a model, or else
        `base_model_name_or_path`.
        """
        if self.files.find("config.json"):
            return self.files
        name = self.settings.get("base_model_name_or_path") or ""
        try:
            return Files.at(name, self.settings.get("revision"))
        except CheckpointError as error:
            raise CheckpointError(
                f"{self.files.location} is an adapter for {name!r}, its base_model_name_or_path, but {error}"
            ) from None

    def resized(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the base's config with the adapter's vocabulary size, which differs if tokens were added."""
        has_safetensors = self.files.find("adapter_model.safetensors")
        stored = (
            open_tensors(self.files, allow_pickle=False, adapter=True) if has_safetensors else {}
        )
        sizes = [
            tensor.shape[0] for name, tensor in stored.items() if _TABLE.fullmatch(_unwrapped(name))
        ]
        return {**config, "vocab_size": max(sizes)} if sizes else dict(config)

    def merge(
        self, base: Mapping[str, Tensor], architecture: Architecture, *, allow_pickle: bool
    ) -> dict[str, Tensor]:
        """Returns the adapted model's tensors."""
        stored = open_tensors(self.files, allow_pickle=allow_pickle, adapter=True)
        stored = {name.removeprefix("base_model.model."): tensor for name, tensor in stored.items()}
        try:
            return _Merge(self.settings, base, stored, architecture).run()
        except InputError as error:
            raise CheckpointError(f"{self.files.location}: {error}") from None
        except (TypeError, AttributeError, re.error) as error:
            raise CheckpointError(
                f"{self.files.location}: {ADAPTER_CONFIG} has a bad value ({error})"
            ) from None


class _Merge:
    """One merge of an adapter into its base. Each step takes tensors out of `left`, and applies them to `merged`.

    Attributes:
        left: the adapter's tensors that have not been applied yet, under the text model's names.
        written: PEFT's own name for each of those. Patterns in the settings refer to these names.
        tied: the names of the embedding and the output layer if the base shares one table between them.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        base: Mapping[str, Tensor],
        stored: Mapping[str, Tensor],
        architecture: Architecture,
    ) -> None:
        self.settings = settings
        self.architecture = architecture
        self.left = of_text_model(stored)
        self.written = of_text_model({name: name for name in stored})
        names_each_expert = any(re.search(r"\.experts\.\d", name) for name in stored)
        self.merged = dict(base) if names_each_expert else with_fused_experts(base, stacked)
        embedding = layout(architecture)["embedding.weight"].pieces[0].name
        if architecture.tied_embeddings and not set(_spellings(embedding)) & base.keys():
            self.merged[embedding] = self.merged[self._in_base(OUTPUT_LAYER)]
        self.embedding = self._in_base(embedding)
        self.tied = (self.embedding, OUTPUT_LAYER) if architecture.tied_embeddings else ()
        if self.tied:
            self.merged.setdefault(OUTPUT_LAYER, self.merged[self.embedding])

    def run(self) -> dict[str, Tensor]:
        self._replace_whole_tensors()
        self._replace_token_rows()
        for factor in filter(None, map(_FIRST_FACTOR.fullmatch, list(self.left))):
            self._add_factors(factor)
        if self.left:
            raise InputError(
                f"the adapter has {min(self.left)!r}, which is no part of LoRA or DoRA"
            )
        for name in (self.embedding, OUTPUT_LAYER):
            if name in self.merged and self.merged[name].shape[0] != self.architecture.vocab_size:
                raise InputError(
                    f"the adapter resizes the vocabulary, but {name!r} has {self.merged[name].shape[0]} rows for "
                    f"{self.architecture.vocab_size} tokens; save it as safetensors with both tables in modules_to_save"
                )
        return self.merged

    def _replace_whole_tensors(self) -> None:
        """Applies the tensors that the adapter stores in full, such as resized embeddings.

        If the base ties its embedding and output layer, a stored table replaces both. The exception is a copy that
        `modules_to_save` trained on its own, which replaces only its module.
        """
        names = [
            name for name in self.left if ".lora_" not in name and not name.endswith(_TOKEN_ROWS)
        ]
        # An adapter may store both a module's original and its trained copy. The copy must win, so we apply it last.
        for name in sorted(names, key=self._is_trained_copy):
            own = self._in_base(_unwrapped(name))
            is_shared = own in self.tied and not self._is_trained_copy(name)
            self.merged |= dict.fromkeys(self.tied if is_shared else [own], self.left.pop(name))

    def _is_trained_copy(self, name: str) -> bool:
        module = _unwrapped(self.written[name]).rpartition(".")[0]
        listed = module.endswith(tuple(self.settings.get("modules_to_save") or ()))
        has_original = (
            f"{_unwrapped(name).rpartition('.')[0]}.original_module.weight" in self.written
        )
        return (listed or has_original) and ".original_module." not in name

    def _replace_token_rows(self) -> None:
        """Applies `trainable_token_indices`.

        That PEFT setting retrains only some tokens' rows of a table. A tied output layer takes the embedding's new rows
        too, unless the adapter stores separate rows for that layer.
        """
        names = [name for name in self.left if name.endswith(_TOKEN_ROWS)]
        for name in names:
            tokens = self.settings.get("trainable_token_indices")
            module = self.written[name].removesuffix(_TOKEN_ROWS)
            if isinstance(tokens, Mapping):
                tokens = next(
                    (each for ending, each in tokens.items() if module.endswith(ending)), None
                )
            own = self._in_base(name.replace(_TOKEN_ROWS, ".weight"))
            rows = self.left.pop(name)
            is_shared = self.tied and own == self.embedding and f"lm_head{_TOKEN_ROWS}" not in names
            for table in self.tied if is_shared else [own]:
                self.merged[table] = with_rows(self.merged[table], tokens or [], rows, table)

    def _add_factors(self, factor: re.Match[str]) -> None:
        wrapper = factor["wrapper"]
        is_embedding = bool(factor["embedding"])
        down = self.left.pop(factor[0])
        up = self._take(
            f"{wrapper}.lora_embedding_B" if is_embedding else f"{wrapper}.lora_B.weight", "LoRA"
        )
        module = _unwrapped(wrapper)
        pattern_key = _unwrapped(self.written[factor[0]].rpartition(".lora_")[0])
        parameter = self._parameter(wrapper, pattern_key)
        name = self._in_base(f"{module}.{parameter or 'weight'}")
        weight = self.merged[name]
        family = FAMILIES[self.architecture.family]

        is_stack = module.endswith(".experts")
        if is_stack:
            transposed = family.transposed_experts or self._has_early_expert_layout(weight, down)
        else:  # Embeddings and GPT-2's layers are stored [in, out].
            transposed = is_embedding or (family.conv1d and name != OUTPUT_LAYER)
        rank = down.shape[0] // (weight.shape[0] if is_stack else 1)
        scale = self._scale(
            f"{pattern_key}.{parameter}" if parameter else pattern_key, max(rank, 1)
        )
        weight = with_factors(weight, up, down, scale, transposed, name)
        if self.settings.get("use_dora"):
            magnitudes = self._take(f"{wrapper}.lora_magnitude_vector", "use_dora")
            weight = with_magnitudes(weight, magnitudes, transposed, name)
        self.merged[name] = weight
        if self.settings.get("lora_bias"):
            bias = self._in_base(f"{module}.bias", "lora_bias")
            self.merged[bias] = with_bias(
                self.merged[bias], self._take(f"{wrapper}.lora_B.bias", "lora_bias"), scale
            )

    def _parameter(self, wrapper: str, module: str) -> str | None:
        """Returns the name of the parameter that a PEFT wrapper module adapts, such as `down_proj`, or None for an
        ordinary layer.

        PEFT does not store the parameter's name. It nests one wrapper for each targeted parameter of a module, so
        `experts.lora_A` is for the last of them and `experts.base_layer.lora_A` is for the one before.
        """
        endings = tuple(f".{name}" for name in self.settings.get("target_parameters") or ())
        targeted = [
            name for name in (*_EXPERT_STACKS, "weight") if f".{module}.{name}".endswith(endings)
        ]
        if not module.endswith(".experts"):
            return "weight" if "weight" in targeted else None
        stacks = [name for name in targeted if name != "weight"]
        depth = wrapper.count(".base_layer")
        if depth >= len(stacks):
            raise InputError(f"target_parameters does not say which weights {wrapper!r} adapts")
        return stacks[-1 - depth]

    def _has_early_expert_layout(self, stack: Tensor, down: Tensor) -> bool:
        """Returns whether the LoRA factors come from PEFT before 0.19, which took experts' matrices to be `[in, out]`.

        The shapes tell us, unless the matrices are square. Then we go by the config's `peft_version`.
        """
        if stack.shape[-2] != stack.shape[-1]:
            return down.shape[-1] == stack.shape[-2]
        version = re.findall(r"\d+", self.settings.get("peft_version") or "0")
        return list(map(int, version)) < [0, 19]

    def _scale(self, module: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        special = (
            alpha
            for pattern, alpha in patterns.items()
            if re.fullmatch(rf"(.*\.)?({pattern})", module)
        )
        alpha = next(special, self.settings.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _take(self, name: str, needed_by: str) -> Tensor:
        if name not in self.left:
            raise InputError(
                f"the adapter has no {name!r}, which {needed_by} needs; is it complete?"
            )
        return self.left.pop(name)

    def _in_base(self, name: str, changed_by: str = "the adapter") -> str:
        """Returns a tensor's name as the base model spells it, with or without a prefix such as "model.".

        If the base has no such tensor, raises an error which says that `changed_by` needs it.
        """
        for spelling in _spellings(name):
            if spelling in self.merged:
                return spelling
        raise InputError(f"{changed_by} needs {name!r}, which the base does not have")


def _spellings(name: str) -> tuple[str, str]:
    """Returns a name with and without its first part, such as "model.", which a checkpoint with no output layer
    omits.
    """
    return name, name.partition(".")[2]


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)
