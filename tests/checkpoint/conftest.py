import importlib.util
import multiprocessing
import os
import shutil

import pytest


@pytest.fixture(scope="session")
def processes():
    """Makes real processes cheaply: they are forked from a clean one that has imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "tests.checkpoint.jobs"])
    return context


@pytest.fixture(scope="session")
def _seaweed(tmp_path_factory):
    program = shutil.which("weed")
    if program is None or importlib.util.find_spec("s3fs") is None:
        reason = "needs the s3 extra and SeaweedFS's `weed` on PATH (conda-forge: seaweedfs)"
        (pytest.fail if os.environ.get("MEGATRON_LITE_REQUIRE_SERVICES") else pytest.skip)(reason)
    from tests.checkpoint.seaweed import Seaweed

    server = Seaweed(program, tmp_path_factory.mktemp("seaweed"))
    yield server
    server.stop()


@pytest.fixture
def s3(_seaweed, monkeypatch):
    """The running server, and an environment that holds its dummy keys and points nowhere else."""
    from tests.checkpoint.seaweed import ACCESS_KEY, SECRET_KEY

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    _seaweed.start()
    return _seaweed
