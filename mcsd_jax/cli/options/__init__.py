"""The flags that several commands share, with a file for each group of them."""

from mcsd_jax.cli.options.common import (
    add_config,
    count,
    note_unused,
    output_file,
    require,
    settings_of,
)
from mcsd_jax.cli.options.decoding import (
    SAMPLING,
    add_decoding,
    add_sampling,
    add_speculation,
    check_decoding,
    plan_names,
    temperatures_of,
)
from mcsd_jax.cli.options.models import (
    LOADING,
    add_mesh,
    add_models,
    add_target,
    mesh_of,
    pipeline_of,
)
from mcsd_jax.cli.options.prompts import CHAT, add_prompt_files, add_prompts, prompts_of, read_files
from mcsd_jax.cli.options.training import add_training, training_of
from mcsd_jax.cli.request_flags import path

__all__ = [
    "CHAT",
    "LOADING",
    "SAMPLING",
    "add_config",
    "add_decoding",
    "add_mesh",
    "add_models",
    "add_prompt_files",
    "add_prompts",
    "add_sampling",
    "add_speculation",
    "add_target",
    "add_training",
    "check_decoding",
    "count",
    "mesh_of",
    "note_unused",
    "output_file",
    "path",
    "pipeline_of",
    "plan_names",
    "prompts_of",
    "read_files",
    "require",
    "settings_of",
    "temperatures_of",
    "training_of",
]
