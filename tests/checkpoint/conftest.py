import multiprocessing

import pytest

from megatron_lite.notices import forget_notices


@pytest.fixture(autouse=True)
def _own_notices():
    forget_notices()


@pytest.fixture(scope="session")
def processes():
    """Makes real processes cheaply: they are forked from a clean one that has imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "tests.checkpoint.jobs"])
    return context
