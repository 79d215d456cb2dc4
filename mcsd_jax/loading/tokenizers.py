"""A checkpoint's tokenizer: finding, loading and copying it."""

import os
import shutil
from pathlib import Path
from typing import Any

from mcsd_jax.loading import store
from mcsd_jax.loading.files import TOKENIZER_FILES, CheckpointError, Files, is_remote
from mcsd_jax.loading.gguf.file import GGUF
from mcsd_jax.loading.gguf.finding import find_gguf, names_gguf
from mcsd_jax.loading.gguf.tokenizer import has_tokenizer, tokenizer_of
from mcsd_jax.models.transformer import Source
from mcsd_jax.system import lazy
from mcsd_jax.system.errors import one_line

Tokenizer = Any  # a transformers tokenizer


def find_tokenizer(source: Source) -> Tokenizer | None:
    """The source's own, if it has one."""
    if _is_gguf(source):
        return _of_gguf(GGUF.open(Path(source.location or "")))
    return None if (files := _files(source)) is None else _load(files, source.name)


def source_of_tokenizer(name: str | os.PathLike[str]) -> Source:
    """For a hub name, a folder or a GGUF file that is to give only its tokenizer."""
    if names_gguf(name):
        return Source({}, name=str(name), location=str(find_gguf(name)))
    files = Files.at(name)
    return Source({}, name=str(name), location=files.location, revision=files.revision)


def copy_tokenizer(source: Source, folder: Path) -> bool:
    """Copy its files as they are, if it has one. Raises if they do not load."""
    if _is_gguf(source):
        return (tokenizer := find_tokenizer(source)) is not None and bool(tokenizer.save_pretrained(folder))
    if (files := _files(source)) is None:
        return False
    names = {*TOKENIZER_FILES, *_load(files, source.name).vocab_files_names.values()}
    found = list(filter(None, map(files.find, sorted(names))))
    for path in found:
        shutil.copyfile(path, folder / path.name)
    if (templates := found[0].parent / "additional_chat_templates").is_dir():
        shutil.copytree(templates, folder / templates.name, copy_function=shutil.copyfile)
    return True


def _is_gguf(source: Source) -> bool:
    return source.location is not None and Path(source.location).is_file()


def _of_gguf(file: GGUF) -> Tokenizer | None:
    try:
        return tokenizer_of(file) if has_tokenizer(file) else None
    except CheckpointError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        raise CheckpointError(f"cannot load the tokenizer of {file.path}: {one_line(error)}") from error


def _files(source: Source) -> Files | None:
    """Where the source keeps its tokenizer now. A saved folder's contents move with each save."""
    if source.location is None:
        return None
    files = Files(source.location, source.revision)
    if (files.is_local or is_remote(files.location)) and store.holds_save(files.location):
        files = Files(str(store.open_save(files.location, "model").local_files))
    # All are fetched here, since transformers takes a file that it cannot reach to be absent.
    # And given a config alone, it would make up an empty tokenizer.
    return files if list(filter(None, map(files.find, TOKENIZER_FILES))) else None


def _load(files: Files, name: str) -> Tokenizer:
    auto_tokenizer = lazy.transformers().AutoTokenizer
    try:
        return auto_tokenizer.from_pretrained(files.location, revision=files.revision, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise CheckpointError(f"cannot load the tokenizer of {name}: {one_line(error)}") from error
