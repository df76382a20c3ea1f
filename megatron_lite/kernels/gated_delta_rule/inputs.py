"""What the Numba and the Triton kernels both require of their inputs."""

from torch import Tensor

from megatron_lite.kernels.tensors import check_shapes, document_numbers, with_dense_rows, with_dense_tokens


def checked_inputs(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Tensor | None
) -> tuple[Tensor, ...]:
    (batch, length, heads, value_size), (groups, key_size) = v.shape, k.shape[2:]
    check_shapes(
        q=(q, k.shape),
        k=(k, (batch, length, groups, key_size)),
        v=(v, (batch, length, heads - heads % groups, value_size)),
        log_decay=(log_decay, (batch, length, heads)),
        beta=(beta, (batch, length, heads)),
        documents=(documents, (batch, length)),
    )
    return *map(with_dense_tokens, (q, k, v)), *map(with_dense_rows, (log_decay, beta)), document_numbers(documents, v)
