"""The output projection and the cross-entropy loss, as one operation."""

from typing import Any

from megatron_lite.kernels.backend import Backend, Example, Operation, late, numba_backend, triton_backend
from megatron_lite.kernels.linear_cross_entropy import reference


def _example(draw: Example) -> dict[str, Any]:
    tokens, hidden, vocabulary_size = draw.batch * draw.length, 32, draw.need("example_channels", 208)
    targets = draw.integers(vocabulary_size, tokens)
    targets[1::5] = -1
    return {
        "hidden": draw.normal(tokens, hidden),
        "weight": draw.normal(vocabulary_size, hidden, std=0.3, mean=0.1),
        "targets": targets,
        "loss_weight": 0.25,
        "z_loss": 0.01,
    }


OPERATION = Operation(
    "linear_cross_entropy",
    reference.linear_cross_entropy,
    (
        triton_backend(late("linear_cross_entropy.chunked", "linear_cross_entropy", backend="triton")),
        numba_backend(late("linear_cross_entropy.chunked", "linear_cross_entropy", backend="numba")),
        Backend("chunked", late("linear_cross_entropy.chunked", "linear_cross_entropy", backend="torch")),
    ),
    _example,
)
