"""Read the tensors in a file of `torch.save`, without running anything that the file names."""

import warnings
from pathlib import Path
from typing import Any

import torch

from megatron_lite.utils.errors import CheckpointError


class _Inert:
    """Stands in for every foreign class and function in a pickle, such as NumPy's random state."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_pickle(file: Path) -> dict[str, Any]:
    """Tensors are mapped into memory, so only those that are used are read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            foreign = torch.serialization.get_unsafe_globals_in_checkpoint(file)
            with torch.serialization.safe_globals([(_Inert, name) for name in foreign]):
                contents = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged archive raises anything
        raise CheckpointError(
            f"{file} cannot be read as plain tensors ({type(error).__name__}). It is damaged, older than PyTorch 1.6, "
            "or holds code, which is never run. Fetch it again"
        ) from error
    if not isinstance(contents, dict):
        raise CheckpointError(f"{file} holds no named tensors. Check that it belongs to a checkpoint")
    return contents
