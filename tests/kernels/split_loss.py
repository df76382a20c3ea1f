"""One rank of the test of a split vocabulary."""

import torch
import torch.distributed as dist

from megatron_lite.kernels import OPERATIONS, VocabularyShard
from megatron_lite.kernels.comparison import results_and_gradients
from tests.kernels import cases


def compare_on_rank():
    rank, operation = dist.get_rank(), OPERATIONS["linear_cross_entropy"]
    arguments = cases.example(operation.name)
    expected, total = results_and_gradients(operation.reference, arguments), len(arguments["weight"])
    # In the second, the last rank holds nothing but padding.
    for rows in (128, 256):
        start = min(rank * rows, total)
        size = min(rows, total - start)
        weight, expected_gradient = torch.full((rows, 32), 9.0), torch.zeros(rows, 32)
        weight[:size] = arguments["weight"].detach()[start : start + size]
        expected_gradient[:size] = expected["gradient of weight"][start : start + size]
        shard = {"weight": weight.requires_grad_(), "vocabulary": VocabularyShard(start, size, total, dist.group.WORLD)}
        for backend in ("numba", "chunked", "reference"):
            actual = results_and_gradients(cases.backend_named(operation.name, backend).load(), arguments | shard)
            dist.all_reduce(actual["gradient of hidden"])
            torch.testing.assert_close(actual, expected | {"gradient of weight": expected_gradient})
