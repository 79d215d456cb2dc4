"""Whether the package's files are still those that this process imported.

A notebook can upgrade or edit the package while it runs. A program that the old code then compiles must not be stored
under a hash of the new files. The package imports this module first, so the files' times are noted before any is read.
"""

import functools
import hashlib
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_SUFFIXES = (".py", ".cc", ".h")


def _files() -> list[Path]:
    return sorted(path for path in _PACKAGE.rglob("*") if path.suffix in _SUFFIXES)


def _stamps() -> dict[Path, tuple[int, int, int]] | None:
    """Returns the size, mtime and ctime of each of the package's source files, or None if one vanishes meanwhile."""
    try:
        statuses = {path: path.stat() for path in _files()}
    except OSError:
        return None
    return {
        path: (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for path, status in statuses.items()
    }


_STAMPS_AT_IMPORT = _stamps()


def is_unchanged() -> bool:
    """Returns whether the package's source files are untouched since the import. Even an undone edit counts."""
    return _STAMPS_AT_IMPORT is not None and _stamps() == _STAMPS_AT_IMPORT


@functools.cache
def digest() -> str:
    """Returns a hash of the package's source files. It identifies the running code only if `is_unchanged()` is true."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in _files())).hexdigest()
