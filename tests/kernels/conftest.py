import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture(scope="session")
def interpreted():
    """Calls a function in a process where Triton interprets its kernels, which it decides when first imported."""
    pytest.importorskip("triton")
    from tests.kernels.interpreter_check import suits_numpy

    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=os.putenv, initargs=("TRITON_INTERPRET", "1")) as worker:
        if not worker.submit(suits_numpy).result():
            pytest.skip("this Triton's interpreter needs an older NumPy")
        yield lambda function, *arguments: worker.submit(function, *arguments).result()
