"""GPT-NeoX's reward file: a token file whose documents hold one number each."""

from pathlib import Path

import numpy as np

from megatron_lite.data.token_file import TokenFile
from megatron_lite.utils.errors import DataError


def read_rewards(prefix: Path) -> np.ndarray:
    """float32 [conversations]."""
    file = TokenFile.open(prefix, may_hold_floats=True)
    if (file.lengths != 1).any():
        raise DataError(f"{prefix} does not hold one reward for each conversation. Write it with --reward-key.")
    return file.shards[0].ids(0, len(file)).astype(np.float32)
