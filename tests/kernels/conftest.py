import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture(scope="session")
def interpreted():
    """Calls a function in a process where Triton interprets its kernels, which it decides when first imported."""
    pytest.importorskip("triton")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=os.putenv, initargs=("TRITON_INTERPRET", "1")) as worker:
        yield lambda function, *arguments: worker.submit(function, *arguments).result()
