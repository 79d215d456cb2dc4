"""Reading a GGUF file's hyperparameters. We refuse a key that we never read, since it might change the logits."""

import re
from typing import Any

import numpy as np

from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.loading.gguf.file import GGUF, REQUIRED

# For each metadata key, the values that have no effect. If a model family does not read the key, we accept only these
# values.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0,),
    "expert_gating_func": (0, 1),  # 1 stands for the softmax.
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "rope.section_order": ("tyxz",),
    "ssm.v_head_reordered": (True,),
    "tensor_data_layout": ("Meta AI original pth",),
    "use_parallel_residual": (False,),
}
_HARMLESS = re.compile(
    r"""# These describe images, sound or pooled embeddings. For text, the axes of a position are all equal.
    (vision|audio|mm)\..* | \w+_token_id | pooling_type | rope\.dimension_sections | (rope\.)?mrope_\w+
    # These could matter only through tensors, and every tensor's name and shape is checked.
    | vocab_size | (expert_(shared_)?)?feed_forward_length | expert_(used_)?count | attention\.head_dim
    | attention\.value_length(_swa)? | attention\.recurrent_layers | full_attention_interval
    # Converters copy the epsilon of either kind of norm, and each family reads the one that it needs.
    | attention\.layer_norm_(rms_)?epsilon
    # These mean nothing without YaRN, and are read with it.
    | rope\.scaling\.(original_context_length|yarn_beta_fast|yarn_beta_slow|yarn_truncate)
    # llama.cpp uses neither of these. The gain that it does apply is `rope.scaling.attn_factor`.
    | rope\.scaling\.(finetuned|yarn_attn_factor)""",
    re.VERBOSE,
)
# The keys under this prefix say that the matrices are stored in a rotated basis, which we do not support.
_ROTATED_WEIGHTS = "prism.hadamard."


class Hyperparameters:
    """Reads a file's hyperparameters, such as `block_count` for `llama.block_count`, and records which keys were
    read.
    """

    def __init__(self, file: GGUF) -> None:
        self.file = file
        self._prefix = f"{file.architecture}."
        self._read: set[str] = set()

    def get(self, key: str, default: object = REQUIRED) -> Any:
        self._read.add(key)
        return shortest_decimal(self.file.get(self._prefix + key, default))

    def uniform(self, key: str, default: object = REQUIRED) -> Any:
        """Returns a size that must be the same in all layers. A file may list it by layer, with 0 where a layer
        lacks the part.
        """
        value = self.get(key, default)
        if not isinstance(value, list):
            return value
        sizes = set(value) - {0}
        if len(sizes) > 1:
            raise self.unsupported(key)
        return max(sizes, default=0)

    def expect(self, key: str, expected: object) -> None:
        """Raises if the file gives `key` any value but `expected`, the only one that we implement for this model
        family.
        """
        if self.get(key, expected) != expected:
            raise self.unsupported(key)

    def unsupported(self, key: str) -> CheckpointError:
        return unsupported_key(self.file, self._prefix + key)

    def refuse_unread(self) -> None:
        """Raises if the file has a key that could change the logits, and that nothing has read."""
        for name, value in self.file.metadata.items():
            if name.startswith(_ROTATED_WEIGHTS):
                raise unsupported_key(self.file, name)
            key = name.removeprefix(self._prefix)
            if key == name or key in self._read or _HARMLESS.fullmatch(key):
                continue
            if value not in _NEUTRAL.get(key, ()):
                raise unsupported_key(self.file, name)


def unsupported_key(file: GGUF, name: str) -> CheckpointError:
    value = shortest_decimal(file.metadata[name])
    return CheckpointError(
        f"{file.path} sets {name} to {value!r:.60}, which is not supported and could change the output; "
        f"if you know that it does not, copy the file with `gguf-new-metadata --remove-metadata {name}`"
    )


def shortest_decimal(value: Any) -> Any:
    """Returns the shortest decimal for a float32, so that a stored 0.699999988 becomes 0.7 again."""
    return float(str(np.float32(value))) if isinstance(value, float) else value
