"""`transformers` is slow to import, and a user's own model does not need it."""

import logging
import sys
from types import ModuleType


def transformers() -> ModuleType:
    """The library, without its warning that "models won't be available" without PyTorch: ours are."""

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
    """Where PyTorch is installed, `transformers` spends seconds on importing it for a config or a tokenizer.

    It asks only once whether it is there. So this is for a process that is ours and runs none of its models.
    """
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        transformers().utils.is_torch_available()
    finally:
        del sys.modules["torch"]
