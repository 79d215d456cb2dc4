"""The flags that commands share, and what they make."""

import argparse
import collections
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from mcsd_jax.system.errors import InputError
from mcsd_jax.system.files import read_text
from mcsd_jax.text.terminal import note

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from mcsd_jax.pipeline.pipeline import Pipeline
    from mcsd_jax.text.prompt_files import PromptRow

Row = TypeVar("Row")

_NUMBERS = (
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
SAMPLING = (*_NUMBERS, "logit_bias", "min_new_tokens")
LOADING = ("draft_layers", "draft_rope_theta", "translate_draft", "int8_target")
CHAT = ("chat", "tools", "chat_template_kwargs", "continue_final_message")


def count(least: int, most: int | None = None) -> Callable[[str], int]:
    """Returns the parser of a flag that takes a whole number."""

    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]+", text) or int(text) < least:
            raise argparse.ArgumentTypeError(
                f"must be a whole number, {least} or more; got {text!r}"
            )
        if most is not None and int(text) > most:
            raise argparse.ArgumentTypeError(
                f"must be at most {most:,}, which is the limit; got {text}"
            )
        return int(text)

    return parse


def path(text: str) -> Path:
    """Parses a flag that takes a path. No shell expands the `~` in a config file."""
    if "://" in text:
        raise argparse.ArgumentTypeError(f"must be on this machine, not at {text}")
    return Path(text).expanduser()


def json_value(text: str) -> Any:
    """Parses a flag that takes JSON, or the name of a file of JSON."""
    try:
        return json.loads(text if text.lstrip().startswith(("{", "[")) else read_text(path(text)))
    except (ValueError, OSError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"must be JSON, or a file of it: {error}") from None


def output_file(text: str) -> Path:
    """Parses a flag that takes a file to write, which a later run may read back."""
    if (file := path(text)).exists() and not file.is_file():
        raise argparse.ArgumentTypeError(f"{text} is a folder or a device; name a file")
    if file.suffix.lower() == ".gz":
        raise argparse.ArgumentTypeError(f"the file is not compressed; leave .gz out of {text}")
    return file


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        type=path,
        metavar="FILE",
        help="read these settings from YAML or JSON; flags win",
    )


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


def add_prompt_files(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("prompts")
    group.add_argument(
        "--prompts",
        nargs="+",
        type=path,
        metavar="FILE",
        help="JSON, JSON Lines, CSV, Parquet, or one per line; - is stdin",
    )
    group.add_argument("--field", help="the key or column that holds the prompt")
    group.add_argument(
        "--encoding", metavar="NAME", help="of the prompt files, such as cp1251; default: Unicode"
    )
    group.add_argument(
        "--template",
        nargs="+",
        help="text with {prompt} or any {column}: one for all, or one per file",
    )
    group.add_argument(
        "--system", metavar="TEXT", help="the system turn of each prompt that has none"
    )
    group.add_argument(
        "--skip", type=count(0), default=0, metavar="N", help="leave out the first N of each file"
    )
    group.add_argument("--limit", type=count(1), metavar="N", help="take at most N from each file")
    group.add_argument(
        "--tools",
        type=json_value,
        metavar="JSON",
        help="schemas for the chat template, or their file",
    )
    group.add_argument(
        "--chat-template-kwargs",
        type=json_value,
        metavar="JSON",
        help="such as '{\"enable_thinking\": false}'",
    )
    group.add_argument(
        "--continue-final-message",
        action="store_const",
        const=True,
        help="go on with a chat's last message",
    )
    return group


def add_prompts(parser: argparse.ArgumentParser) -> None:
    group = add_prompt_files(parser)
    group.add_argument(
        "--datapath",
        type=path,
        metavar="FILE",
        action=_editing(_datapath),
        help="--prompts with --no-chat",
    )
    group.add_argument(
        "--limit-per-category", type=count(1), metavar="N", help="a file without categories is one"
    )
    group.add_argument(
        "--no-chat", dest="chat", action="store_false", help="do not apply the chat template"
    )
    group.add_argument("--max-new-tokens", type=count(1), metavar="N", help="default: 128")
    group.add_argument(
        "--batch-size", type=count(1, 4096), metavar="N", help="slots: prompts decoded at once"
    )
    group.add_argument("--seed", type=count(0))
    parser.set_defaults(chat=True)


def add_training(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="FOLDER", help="where to save the result; it may begin gs://"
    )
    parser.add_argument(
        "--work",
        type=path,
        metavar="FOLDER",
        help="where to keep data and state; default: OUT-work",
    )
    parser.add_argument(
        "--json", action="store_true", help="print the report as JSON instead of a table"
    )
    parser.add_argument(
        "--max-prompt-tokens",
        type=count(1),
        metavar="N",
        help="leave out longer prompts; default: 512",
    )
    parser.add_argument("--epochs", type=count(1), metavar="N")
    parser.add_argument("--learning-rate", type=float, metavar="X")
    add_models(parser)
    add_prompts(parser)


def training_of(arguments: argparse.Namespace, kind: type) -> dict[str, Any]:
    """Returns the arguments that all training takes. `kind` is the class of its recipe, whose fields have flags."""
    from mcsd_jax.lab.train.folders import checked_work_folder

    recipe = kind(**settings_of(arguments, *(field.name for field in dataclasses.fields(kind))))
    require(arguments, "target_model", "prompts", "out")
    checked_work_folder(arguments.out, arguments.work)  # A bad folder fails before any model loads.
    rows = prompts_of(arguments)
    answers = {}
    if (field := getattr(arguments, "answer_field", None)) is not None:
        if lacking := next((row for row in rows if not row.columns.get(field)), None):
            raise InputError(
                f"{lacking.place} has no answer under {field!r}; it has {', '.join(lacking.columns) or 'no more'}"
            )
        answers = {"answers": [row.columns[field] for row in rows]}
    pipeline = pipeline_of(arguments, rows)
    prompts = [row.prompt for row in rows]
    names = (
        "out",
        "work",
        "seed",
        "progress",
        "max_new_tokens",
        "max_prompt_tokens",
        "batch_size",
        *CHAT,
    )
    return {
        "pipeline": pipeline,
        "prompts": prompts,
        "recipe": recipe,
        **answers,
        **settings_of(arguments, *names),
    }


def add_sampling(group: argparse._ActionsContainer, *, several_temperatures: bool = False) -> None:
    group.add_argument(
        "--temperature", type=float, nargs="+" if several_temperatures else None, help="0 is greedy"
    )
    for name in _NUMBERS:
        group.add_argument(
            f"--{name.replace('_', '-')}", type=int if name == "top_k" else float, metavar="X"
        )
    group.add_argument(
        "--logit-bias", type=json_value, metavar="JSON", help="by token id, such as '{\"13\": -5}'"
    )
    group.add_argument(
        "--min-new-tokens", type=count(0), metavar="N", help="hold back the end token for this long"
    )


def add_decoding(parser: argparse.ArgumentParser, *, several_temperatures: bool = False) -> None:
    group = parser.add_argument_group("sampling (default: the target's generation_config.json)")
    add_sampling(group, several_temperatures=several_temperatures)
    group.add_argument(
        "--sampling-type",
        choices=("argmax", "sampling"),
        action=_editing(_sampling_type),
        help="greedy, or temperature 1 with no filter",
    )
    add_speculation(parser)


def add_speculation(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speculation (default: what measures fastest on this device)")
    group.add_argument(
        "--tree", help="auto, none, 4x2x2, chain:5, parents such as [-1,0,0,1], or dynamic:size=16"
    )
    group.add_argument(
        "--k-config",
        metavar="4,2,2",
        action=_editing(_k_config),
        help="the paper's method with this tree",
    )
    group.add_argument(
        "--verifier",
        help="coupled (the default), traversal, univer, without_replacement, with_replacement, naive or "
        "naive_without_replacement",
    )
    group.add_argument(
        "--replacement",
        nargs=0,
        action=_editing(_replacement),
        help="draw candidates with replacement",
    )
    group.add_argument(
        "--naive-sampling",
        nargs=0,
        action=_editing(_naive),
        help="accept a candidate that the target draws too",
    )
    group.add_argument("--head", metavar="FOLDER", help="an acceptance head")
    group.add_argument(
        "--stop-threshold",
        type=float,
        metavar="X",
        help="stop drafting at this risk of a rejection",
    )
    group.add_argument(
        "--node-threshold", type=float, metavar="X", help="leave out nodes less likely than this"
    )
    group.add_argument(
        "--adaptive", action=argparse.BooleanOptionalAction, help="let the plan follow the work"
    )
    group.add_argument(
        "--draft-forced",
        action=argparse.BooleanOptionalAction,
        help="draft what a constraint forces",
    )
    group.add_argument(
        "--min-depth", type=count(1), metavar="N", help="levels that are always drafted"
    )
    group.add_argument(
        "--tail-rows", type=count(1), metavar="N", help="speculate only on a batch's last N rows"
    )
    group.add_argument(
        "--lookup", action="store_const", const=True, help="also draft from the text so far"
    )
    group.add_argument(
        "--int8-draft", action=argparse.BooleanOptionalAction, help="quantise the draft to 8 bits"
    )
    group.add_argument(
        "--int4-draft", action=argparse.BooleanOptionalAction, help="quantise the draft to 4 bits"
    )
    group.add_argument(
        "--draft-vocabulary", type=count(1), metavar="N", help="draft only the N lowest token ids"
    )
    group.add_argument(
        "--disable-tree-attn",
        dest="tree_attention",
        action="store_const",
        const=False,
        help="score each candidate as its own sequence",
    )


def require(arguments: argparse.Namespace, *names: str) -> None:
    for name in names:
        if not getattr(arguments, name):
            raise InputError(f"--{name.replace('_', '-')} is needed, as a flag or in --config")


def note_unused(arguments: argparse.Namespace, names: Sequence[str], when: str) -> None:
    """Says which settings do nothing. That is no error, since one config may serve several runs."""
    if given := [f"--{name.replace('_', '-')}" for name in names if getattr(arguments, name)]:
        note(f"mcsd: ignoring {', '.join(given)} {when}")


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


def read_files(
    arguments: argparse.Namespace, read: Callable[..., list[Row]], **options: object
) -> list[Row]:
    """Returns the rows that `read` finds in each of the files of `--prompts`."""
    files = arguments.prompts or []
    templates = arguments.template or [None]
    if len(templates) not in (1, len(files)):
        raise InputError(
            f"--template takes one template, or one for each of the {len(files)} prompt files"
        )
    options |= settings_of(arguments, "field", "skip", "limit", "encoding", "system")
    return [
        row
        for file, template in zip(files, itertools.cycle(templates))
        for row in read(file, template=template, **options)
    ]


def prompts_of(arguments: argparse.Namespace) -> "list[PromptRow]":
    from mcsd_jax.text.prompt_files import read_prompts

    if not arguments.prompts:
        note_unused(
            arguments,
            ("field", "encoding", "skip", "limit", "limit_per_category"),
            "without --prompts",
        )
    keep = bool(arguments.continue_final_message)
    own = getattr(arguments, "row_settings", False)
    rows = read_files(arguments, read_prompts, keep_last_answer=keep, row_settings=own)
    seen: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    return [
        row for row in rows if next(seen[row.group]) < (arguments.limit_per_category or len(rows))
    ]


def settings_of(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Returns those of the named settings that were given."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def plan_names(arguments: argparse.Namespace) -> list[str]:
    """Returns the settings of a `Plan` that this command has flags for."""
    from mcsd_jax.decode.plan import Plan

    return [name for name in vars(Plan()) if hasattr(arguments, name)]


def check_decoding(arguments: argparse.Namespace) -> None:
    """Refuses bad settings before any model loads."""
    from mcsd_jax.core.sampling import Sampling
    from mcsd_jax.decode.plan import Plan

    given = settings_of(arguments, *plan_names(arguments))
    Plan.of(
        Plan(tree="dynamic", verifier="coupled"),
        **{name: each for name, each in given.items() if each != "auto"},
    )
    for temperature in temperatures_of(arguments):
        Sampling(temperature=temperature or 0, **settings_of(arguments, *SAMPLING)).for_batch(1)
    if arguments.draft_model is None:
        note_unused(
            arguments,
            ("int8_draft", "int4_draft", "draft_vocabulary", "min_depth"),
            "without --draft-model",
        )


def temperatures_of(arguments: argparse.Namespace) -> list[float | None]:
    given = arguments.temperature
    return list(dict.fromkeys(given)) if isinstance(given, list) else [given]


def pipeline_of(
    arguments: argparse.Namespace,
    rows: "Sequence[PromptRow]",
    resumed: Mapping[str, Any] | None = None,
) -> "Pipeline":
    """Loads the models. `rows` are checked against them here, where an error can still name the file and line.

    Args:
        resumed: the settings of a run that goes on. It keeps its dtype, whatever `auto` would choose now.
    """
    require(arguments, "target_model")
    from mcsd_jax.pipeline.pipeline import Pipeline

    if not arguments.progress:
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
    pipeline = Pipeline.from_pretrained(
        arguments.target_model,
        arguments.draft_model,
        dtype=(resumed or {}).get("dtype", "auto")
        if arguments.dtype == "auto"
        else arguments.dtype,
        mesh=mesh_of(arguments),
        head=arguments.head,
        **settings_of(arguments, "tokenizer", *LOADING),
    )
    for row in rows:
        pipeline.encode(row.prompt, name=row.place, **settings_of(arguments, *CHAT))
    return pipeline


def _editing(edit: Callable[[argparse.Namespace, Any], None]) -> type[argparse.Action]:
    """Returns an action by which a flag of the paper's code sets ours, so that whichever flag comes last wins."""

    class Edit(argparse.Action):
        def __call__(
            self,
            _: object,
            namespace: argparse.Namespace,
            values: object,
            option_string: object = None,
        ) -> None:
            edit(namespace, values)

    return Edit


def _datapath(arguments: argparse.Namespace, path: Path) -> None:
    arguments.prompts = [path]
    arguments.chat = False


def _k_config(arguments: argparse.Namespace, tree: str) -> None:
    arguments.tree = tree
    arguments.verifier = arguments.verifier or "without_replacement"


def _sampling_type(arguments: argparse.Namespace, kind: str) -> None:
    arguments.temperature = float(kind == "sampling")
    arguments.top_k = 0
    arguments.top_p = 1.0
    arguments.min_p = 0.0
    arguments.repetition_penalty = 1.0


def _replacement(arguments: argparse.Namespace, _: object) -> None:
    arguments.verifier = (
        "naive" if (arguments.verifier or "").startswith("naive") else "with_replacement"
    )


def _naive(arguments: argparse.Namespace, _: object) -> None:
    arguments.verifier = (
        "naive"
        if arguments.verifier in ("with_replacement", "naive")
        else "naive_without_replacement"
    )
