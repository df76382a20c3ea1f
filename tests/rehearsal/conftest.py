import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.rehearsal.worker import call


@pytest.fixture(scope="module")
def apart():
    """Calls "module:function" of this folder in a process that the fake GPU may change, and that sees no real one."""
    if not os.environ.get("MEGATRON_LITE_REQUIRE_SERVICES"):
        pytest.importorskip("triton")
        if not shutil.which("g++"):
            pytest.skip("needs g++")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=os.putenv, initargs=("CUDA_VISIBLE_DEVICES", "")) as worker:
        yield lambda function, *arguments: worker.submit(call, function, *arguments).result()
