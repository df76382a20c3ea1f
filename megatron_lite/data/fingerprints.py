"""Short digests that identify data by its content."""

import json
from pathlib import Path
from typing import Any

import xxhash


def digest_of(*values: Any) -> str:
    """Digest of JSON values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def digest_of_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
