"""Importing `transformers` only when it is needed: it is slow to import, and a user's own model does not need it."""

import logging
import sys
from types import ModuleType


def transformers() -> ModuleType:
    """Imports `transformers`, and hides its warning that no model is available without PyTorch, since ours are."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        import transformers
    finally:
        logger.removeFilter(is_relevant)
    return transformers


def import_transformers_without_torch() -> None:
    """Makes `transformers` believe that PyTorch is absent, which saves seconds when it loads a config or a tokenizer.

    The library remembers this, so call it only in a process of our own that runs no PyTorch model.
    """
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        transformers().utils.is_torch_available()
    finally:
        del sys.modules["torch"]
