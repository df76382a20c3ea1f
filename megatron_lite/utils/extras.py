"""Late imports of optional dependencies."""

import importlib
import logging
from typing import Any

from megatron_lite.utils.errors import UserError


def import_extra(module: str, *, extra: str, needed_for: str) -> Any:
    # transformers loads torchao wherever it is installed, which then complains of GPU libraries that nothing here uses.
    logging.getLogger("torchao").setLevel(logging.ERROR)
    logging.getLogger("torch.utils._pytree").disabled = True
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{needed_for} needs the '{extra}' extra ({error}). "
            f'In a clone of megatron-lite, run: pip install ".[{extra}]"'
        ) from error
