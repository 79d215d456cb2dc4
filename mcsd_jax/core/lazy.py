"""`transformers` is slow to import, and a user's own model does not need it."""

import logging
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
