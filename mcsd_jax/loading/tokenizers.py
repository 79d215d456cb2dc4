"""A checkpoint's tokenizer: finding, loading and copying it."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

import cachetools

from mcsd_jax.loading import store
from mcsd_jax.loading.files import (
    TOKENIZER_FILES,
    CheckpointError,
    Files,
    UnsupportedTokenizerError,
    is_remote,
)
from mcsd_jax.loading.gguf.file import GGUF
from mcsd_jax.loading.gguf.finding import find_gguf, names_gguf
from mcsd_jax.loading.gguf.tokenizer import has_tokenizer, tokenizer_of
from mcsd_jax.models.source import Source
from mcsd_jax.system import lazy
from mcsd_jax.system.errors import one_line

Tokenizer = Any  # This is a tokenizer of `transformers`, which is imported only when one is needed.

# Tokenizers that `peek_tokenizer` loaded, keyed by their files' sizes and times, with room for a target's and a
# draft's. Each is handed out only once, since whoever gets a tokenizer may modify it.
_UNCLAIMED: cachetools.FIFOCache[object, Tokenizer] = cachetools.FIFOCache(maxsize=2)


def find_tokenizer(source: Source) -> Tokenizer | None:
    """Loads the source's own tokenizer, if it has one."""
    if not (paths := _paths(source)):
        return None
    unclaimed = _UNCLAIMED.pop(_state(paths), None)
    return _load(source, paths[0]) if unclaimed is None else unclaimed


def find_vocabulary(source: Source) -> Tokenizer | None:
    """Loads a tokenizer only for comparing vocabularies. Unlike `find_tokenizer`, this accepts an unknown GGUF
    pre-tokenizer.
    """
    try:
        return find_tokenizer(source)
    except UnsupportedTokenizerError:
        if not _is_gguf(source):
            raise
    return tokenizer_of(GGUF.open(_paths(source)[0]), only_vocabulary=True)


def peek_tokenizer(source: Source) -> Tokenizer | None:
    """Loads the source's tokenizer, and caches it so that the next `find_tokenizer` need not load it again. An
    unsupported kind gives None.
    """
    with contextlib.suppress(UnsupportedTokenizerError):
        if (tokenizer := find_tokenizer(source)) is not None:
            _UNCLAIMED[_state(_paths(source))] = tokenizer
            return tokenizer
    return None


def source_of_tokenizer(name: str | os.PathLike[str]) -> Source:
    """Returns a `Source` for a hub name, a folder or a GGUF file of which only the tokenizer is wanted."""
    if names_gguf(name):
        return Source({}, name=str(name), location=str(find_gguf(name, any_architecture=True)))
    files = Files.at(name)
    return Source({}, name=str(name), location=files.location, revision=files.revision)


def copy_tokenizer(source: Source, folder: Path) -> bool:
    """Copies the source's tokenizer files unchanged, and returns whether it has any. Raises if they do not load."""
    if (tokenizer := find_tokenizer(source)) is None:
        return False
    if _is_gguf(source):
        return bool(tokenizer.save_pretrained(folder))
    paths = _paths(source, *tokenizer.vocab_files_names.values())
    for path in paths:
        shutil.copyfile(path, folder / path.name)
    if (templates := paths[0].parent / "additional_chat_templates").is_dir():
        shutil.copytree(templates, folder / templates.name, copy_function=shutil.copyfile)
    return True


def _is_gguf(source: Source) -> bool:
    return source.location is not None and Path(source.location).is_file()


def _paths(source: Source, *further: str) -> list[Path]:
    """Returns the local paths of the source's tokenizer files. We look them up each time, since saving a model again in
    the same folder moves them.
    """
    if source.location is None:
        return []
    if _is_gguf(source):
        return [Path(source.location)]
    files = Files(source.location, source.revision)
    if (files.is_local or is_remote(files.location)) and store.holds_save(files.location):
        files = Files(str(store.open_save(files.location, "model").local_files))
    # We download the files ourselves, since `transformers` silently treats a file that it cannot reach as missing.
    return list(filter(None, map(files.find, dict.fromkeys((*TOKENIZER_FILES, *further)))))


def _state(paths: list[Path]) -> tuple[tuple[Path, int, int], ...]:
    return tuple((path, path.stat().st_mtime_ns, path.stat().st_size) for path in paths)


def _load(source: Source, first_file: Path) -> Tokenizer | None:
    try:
        if _is_gguf(source):
            file = GGUF.open(first_file)
            return tokenizer_of(file) if has_tokenizer(file) else None
        location = source.location if source.revision else first_file.parent
        auto_tokenizer = lazy.transformers().AutoTokenizer
        return auto_tokenizer.from_pretrained(
            location, revision=source.revision, trust_remote_code=False
        )
    except CheckpointError:
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        is_unsupported = isinstance(error, ImportError) or "trust_remote_code" in str(error)
        kind = UnsupportedTokenizerError if is_unsupported else CheckpointError
        raise kind(f"cannot load the tokenizer of {source.name}: {one_line(error)}") from error
