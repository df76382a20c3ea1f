import pytest

from tests.launch.jobs import Workspace


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(tmp_path / "work")
    yield workspace
    workspace.clean_up()
