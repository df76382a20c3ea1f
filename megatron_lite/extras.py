"""Late imports of optional dependencies."""

import importlib
from typing import Any

from megatron_lite.errors import UserError


def import_extra(module: str, *, extra: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{needed_for} needs the '{extra}' extra ({error}). "
            f'In a clone of megatron-lite, run: pip install ".[{extra}]"'
        ) from error
