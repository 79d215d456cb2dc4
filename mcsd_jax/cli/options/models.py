"""The flags that name the models and their mesh, and loading a pipeline from them."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mcsd_jax.cli.options.common import add_config, count, require, settings_of
from mcsd_jax.cli.options.prompts import CHAT
from mcsd_jax.system.errors import InputError

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from mcsd_jax.pipeline.pipeline import Pipeline
    from mcsd_jax.text.prompt_files import PromptRow
LOADING = ("draft_layers", "draft_rope_theta", "translate_draft", "int8_target")


def add_target(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    parser.add_argument(
        "--disable-tqdm", dest="progress", action="store_false", help="show no progress bars"
    )
    group = parser.add_argument_group("models")
    group.add_argument("--target-model", metavar="NAME", help="a hub name or a folder")
    group.add_argument("--tokenizer", metavar="NAME", help="default: the target's")
    group.add_argument(
        "--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto"
    )
    group.add_argument(
        "--fp16", dest="dtype", action="store_const", const="float16", help="--dtype float16"
    )
    group.add_argument(
        "--int8-target",
        action="store_const",
        const=True,
        help="hold its weights in half the memory",
    )
    group.add_argument(
        "--auto-model", action="store_true", help="no effect: the config names the family"
    )
    add_mesh(group)
    parser.set_defaults(
        draft_model=None, draft_layers=None, draft_rope_theta=None, translate_draft=None, head=None
    )
    return group


def add_models(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    group = add_target(parser)
    group.add_argument(
        "--draft-model",
        metavar="NAME",
        help="a model with the same tokenizer; a drafter; mtp; suffix",
    )
    group.add_argument(
        "--draft-layers",
        nargs="+",
        type=count(0),
        metavar="N",
        help="the target's layers that a drafter reads",
    )
    group.add_argument(
        "--draft-rope-theta", type=float, metavar="X", help="in place of a drafter's own"
    )
    group.add_argument(
        "--translate-draft",
        action="store_const",
        const=True,
        help="take a draft model with another tokenizer",
    )


def add_mesh(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--mesh",
        metavar="DxM",
        help="split batches D ways and the model M ways: 2x4, or data=2,fsdp=2,model=2",
    )


def mesh_of(arguments: argparse.Namespace) -> "Mesh | None":
    if arguments.mesh is None:
        return None
    from mcsd_jax.core.sharding import make_mesh

    if sizes := re.fullmatch(r"(?:([0-9]{1,9})[x,])?([0-9]{1,9})", arguments.mesh):
        return make_mesh(data=int(sizes[1] or 1), model=int(sizes[2]))
    if not re.fullmatch(r"((data|fsdp|model)=[0-9]{1,9}(,|$))+", arguments.mesh):
        raise InputError(
            f"--mesh: cannot read {arguments.mesh!r}; write it like 2x4, or data=2,model=4"
        )
    return make_mesh(
        **{name: int(size) for name, size in re.findall(r"(\w+)=([0-9]+)", arguments.mesh)}
    )


def pipeline_of(
    arguments: argparse.Namespace,
    rows: "Sequence[PromptRow]",
    resumed: Mapping[str, Any] | None = None,
) -> "Pipeline":
    """Loads the models, and checks the prompts in `rows` against them while an error can still name file and line.

    Args:
        resumed: the stored settings of a run that is being resumed. With `--dtype auto`, that run's dtype is used
            again.
    """
    require(arguments, "target_model")
    from mcsd_jax.pipeline.pipeline import Pipeline

    if not arguments.progress:
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
    dtype = arguments.dtype
    if dtype == "auto" and resumed:
        dtype = resumed.get("dtype", "auto")
    pipeline = Pipeline.from_pretrained(
        arguments.target_model,
        arguments.draft_model,
        dtype=dtype,
        mesh=mesh_of(arguments),
        head=arguments.head,
        **settings_of(arguments, "tokenizer", *LOADING),
    )
    for row in rows:
        pipeline.encode(row.prompt, name=row.place, **settings_of(arguments, *CHAT))
    return pipeline
