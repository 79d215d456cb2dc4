"""Multi-candidate speculative decoding in JAX: the target's exact distribution, sooner."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mcsd_jax.bench.tree_picture import plot_tree as plot_tree
    from mcsd_jax.checkpoints.heads import load_head as load_head
    from mcsd_jax.checkpoints.heads import save_head as save_head
    from mcsd_jax.checkpoints.load import load_model as load_model
    from mcsd_jax.checkpoints.save import save_model as save_model
    from mcsd_jax.core.errors import InputError as InputError
    from mcsd_jax.core.errors import InputTypeError as InputTypeError
    from mcsd_jax.core.processors import Prefix as Prefix
    from mcsd_jax.core.sampling import Sampling as Sampling
    from mcsd_jax.core.sharding import make_mesh as make_mesh
    from mcsd_jax.core.tree import DynamicTree as DynamicTree
    from mcsd_jax.core.tree import Tree as Tree
    from mcsd_jax.decode.generate import generate as generate
    from mcsd_jax.decode.plan import Plan as Plan
    from mcsd_jax.decode.result import FinishReason as FinishReason
    from mcsd_jax.decode.result import Origin as Origin
    from mcsd_jax.decode.result import Result as Result
    from mcsd_jax.decode.result import Stats as Stats
    from mcsd_jax.decode.result import TopLogprobs as TopLogprobs
    from mcsd_jax.decode.result import Trace as Trace
    from mcsd_jax.draft.head import Head as Head
    from mcsd_jax.models.cache.attend import attend as attend
    from mcsd_jax.models.cache.full import Cache as Cache
    from mcsd_jax.models.cache.full import KeyValues as KeyValues
    from mcsd_jax.models.check import check_model as check_model
    from mcsd_jax.models.params import from_params as from_params
    from mcsd_jax.models.params import to_params as to_params
    from mcsd_jax.models.protocol import Model as Model
    from mcsd_jax.models.scoring import logits as logits
    from mcsd_jax.models.scoring import logprobs as logprobs
    from mcsd_jax.models.shrink import keep_tokens as keep_tokens
    from mcsd_jax.models.shrink import quantize as quantize
    from mcsd_jax.pipeline.answer import Answer as Answer
    from mcsd_jax.pipeline.pipeline import Pipeline as Pipeline
    from mcsd_jax.train.distill import DistillRecipe as DistillRecipe
    from mcsd_jax.train.distill import distill as distill
    from mcsd_jax.train.head import HeadRecipe as HeadRecipe
    from mcsd_jax.train.head import train_head as train_head
    from mcsd_jax.tune.search import tune_plan as tune_plan
    from mcsd_jax.verify import Verifier as Verifier

__version__ = "0.1.0"

# Imported on first use, so that `mcsd --help` does not wait for JAX.
_MODULES = {
    "bench.tree_picture": ["plot_tree"],
    "checkpoints.heads": ["load_head", "save_head"],
    "checkpoints.load": ["load_model"],
    "checkpoints.save": ["save_model"],
    "decode.generate": ["generate"],
    "decode.result": ["FinishReason", "Origin", "Result", "Stats", "TopLogprobs", "Trace"],
    "draft.head": ["Head"],
    "core.errors": ["InputError", "InputTypeError"],
    "models.cache.attend": ["attend"],
    "models.cache.full": ["Cache", "KeyValues"],
    "models.check": ["check_model"],
    "models.params": ["from_params", "to_params"],
    "models.protocol": ["Model"],
    "models.shrink": ["keep_tokens", "quantize"],
    "models.scoring": ["logits", "logprobs"],
    "pipeline.answer": ["Answer"],
    "pipeline.pipeline": ["Pipeline"],
    "decode.plan": ["Plan"],
    "core.processors": ["Prefix"],
    "core.sampling": ["Sampling"],
    "core.sharding": ["make_mesh"],
    "train.distill": ["DistillRecipe", "distill"],
    "train.head": ["HeadRecipe", "train_head"],
    "core.tree": ["DynamicTree", "Tree"],
    "tune.search": ["tune_plan"],
    "verify": ["Verifier"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
