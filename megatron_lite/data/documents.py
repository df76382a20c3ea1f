"""Token files as a sequence of documents, for scripts. It needs no config and no tokenizer, and writes no cache."""

from collections.abc import Sequence
from pathlib import Path
from typing import get_args, overload

import numpy as np

from megatron_lite.config.data import TokenDtype
from megatron_lite.data.inputs import pair_named
from megatron_lite.data.readers import Reading, find_inputs, is_token_array, reading_of
from megatron_lite.data.readers.arrays import ARRAY_ENDINGS, open_array
from megatron_lite.data.readers.remote import is_url, shown
from megatron_lite.data.token_file import TokenFile
from megatron_lite.utils.errors import DataError

_NO_TOKEN = -1


class TokenDocuments(Sequence[np.ndarray]):
    """Each document is a read-only array of token ids, mapped from the file."""

    def __init__(self, file: TokenFile, has_boundaries: bool) -> None:
        self._file = file
        self.has_boundaries = has_boundaries
        """False if nothing tells where documents end, so that each file counts as one."""

    @property
    def lengths(self) -> np.ndarray:
        return self._file.lengths

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(shard.dtype for shard in self._file.shards))

    @property
    def paths(self) -> list[Path]:
        return [each.path for each in self._file.files]

    def __len__(self) -> int:
        return len(self._file)

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice) -> list[np.ndarray]: ...
    def __getitem__(self, index: int | slice) -> np.ndarray | list[np.ndarray]:
        chosen = range(len(self))[index]
        return self._file[chosen] if isinstance(chosen, int) else [self._file[each] for each in chosen]


def open_documents(name: str, eod_id: int | None = None, dtype: str | None = None) -> TokenDocuments:
    """`name` is read as `data_path` is. The other two are for files that have no index, or no header."""
    if is_url(name):
        raise DataError(f"{shown(name)} is a URL. Token files are mapped from a disk, so download it first.")
    if dtype not in (None, *get_args(TokenDtype)):
        raise DataError(f"Token ids cannot be of type {dtype}. Give one of {', '.join(get_args(TokenDtype))}.")
    inputs = [f"{prefix}.bin"] if (prefix := pair_named(name)) else find_inputs(name)
    if other := next((path for path in inputs if not is_token_array(path)), None):
        raise DataError(
            f"{other} is not a token file ({', '.join(ARRAY_ENDINGS)}). `megatron-lite preprocess` makes one from it."
        )
    reading = Reading([None], 0, _NO_TOKEN if eod_id is None else eod_id, token_dtype=dtype)
    with reading_of(name):
        arrays = [open_array(path, reading) for path in inputs]
        if len(arrays) == 1 and "index" in arrays[0].beside:
            return TokenDocuments(TokenFile.open(Path(inputs[0]).with_suffix("")), has_boundaries=True)
        lengths = np.concatenate([array.lengths(eod_id, None) for array in arrays])
    starts = lengths.cumsum(dtype=np.int64) - lengths
    file = TokenFile.of_shards(Path(name), [array.tokens for array in arrays], lengths, starts)
    return TokenDocuments(file, has_boundaries=eod_id is not None or not any(array.is_unmarked for array in arrays))
