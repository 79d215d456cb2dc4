"""Save a checkpoint with Orbax, or for transformers. This also reads PyTorch .bin weights, with the torch extra."""

import argparse

from mcsd_jax.cli import options
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.terminal import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", nargs="?", default=argparse.SUPPRESS, help="a hub name or a folder"
    )
    parser.add_argument("folder", nargs="?", default=argparse.SUPPRESS, help="where to save it")
    parser.add_argument("--target-model", metavar="NAME", help="the source, as a flag")
    parser.add_argument("--out", metavar="FOLDER", help="the folder, as a flag")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="default: the source's own"
    )
    parser.add_argument("--format", choices=("orbax", "safetensors"), default="orbax")
    parser.add_argument("--revision", help="a hub branch, tag or commit")
    options.add_mesh(parser)
    options.add_config(parser)


def run(arguments: argparse.Namespace) -> None:
    source = getattr(arguments, "source", arguments.target_model)
    folder = getattr(arguments, "folder", arguments.out)
    if source is None or folder is None:
        raise InputError(
            "give the checkpoint and a folder to save it in: mcsd convert SOURCE FOLDER"
        )
    from mcsd_jax.loading.save import convert

    model = convert(
        source,
        folder,
        mesh=options.mesh_of(arguments),
        **options.settings_of(arguments, "dtype", "revision", "format"),
    )
    note(f"saved {source} in {model.dtype.name} to {folder}")
