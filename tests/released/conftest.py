import shutil

import pytest

from megatron_lite.config.blocks import BLOCK_TYPE_NAMES
from megatron_lite.model import BLOCK_TYPES
from tests.released.probes import RELEASE


@pytest.fixture
def release_folder(tmp_path, monkeypatch):
    """The current folder, with the release's corpus and checkpoints. Blocks that a test registers end with it."""
    shutil.copytree(RELEASE / "checkpoints", tmp_path, dirs_exist_ok=True)
    shutil.copy(RELEASE / "corpus.jsonl", tmp_path)
    monkeypatch.chdir(tmp_path)
    before = set(BLOCK_TYPES)
    yield tmp_path
    for name in set(BLOCK_TYPES) - before:
        del BLOCK_TYPES[name]
        BLOCK_TYPE_NAMES.remove(name)
