"""The reference model's log-probabilities on disk, by the digest of each sequence. Format 1.

An entry is any number of parts, each named after its own checksum. A part appears whole or not at all and is never
changed, so jobs can share an entry without a lock, and a kill loses only what was not yet written.
"""

from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from megatron_lite.data.cache import Cache, description_of
from megatron_lite.utils.files import atomic_path
from megatron_lite.utils.notices import notice

_FORMAT = 1
_RECORD = np.dtype([("digest", "<u8"), ("log_prob", "<f8")])


class ReferenceCache:
    def __init__(self, cache: Cache, key: Any, reference: str) -> None:
        """`key` has all that decides the values, and `reference` names the weights for `inspect`."""

        def described(stem: Path) -> Path:
            description_of(stem).stat()
            return stem

        doing = f"Caching the log-probabilities of {reference}"
        self._stem = cache.fetch("reference", [_FORMAT, key], described, lambda stem: None, doing)

    def read(self) -> dict[int, float]:
        values: dict[int, float] = {}
        for path in sorted(self._stem.parent.glob(f"{self._stem.name}.*.part")):
            try:
                content = path.read_bytes()
            except OSError:
                continue  # like a damaged part, it is computed again
            if path == self._path_of(content):
                values.update(np.frombuffer(content, _RECORD).tolist())
        return values

    def add(self, values: dict[int, float]) -> None:
        content = np.array(list(values.items()), _RECORD).tobytes()
        try:
            with atomic_path(self._path_of(content)) as scratch:
                scratch.write_bytes(content)
        except OSError as error:
            notice(
                f"the reference's log-probabilities cannot be kept in {self._stem.parent} ({error.strerror}), so a "
                "resumed run will compute them again. data_cache_dir sets another folder"
            )

    def _path_of(self, content: bytes) -> Path:
        return Path(f"{self._stem}.{xxhash.xxh3_64_hexdigest(content)}.part")
