import shutil

import pytest

from tests.released.probes import RELEASE


@pytest.fixture
def release_folder(tmp_path, monkeypatch):
    """The current folder, with the release's corpus and checkpoints."""
    shutil.copytree(RELEASE / "checkpoints", tmp_path, dirs_exist_ok=True)
    shutil.copy(RELEASE / "corpus.jsonl", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path
