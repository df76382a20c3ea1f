from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.backend import Kernel
from megatron_lite.kernels.causal_conv.reference import causal_conv
from megatron_lite.kernels.selective_scan.reference import selective_scan


def mamba_inner(
    xz: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    x_proj_weight: Tensor,
    dt_proj_weight: Tensor,
    out_proj_weight: Tensor,
    A: Tensor,
    D: Tensor,
    delta_bias: Tensor,
    documents: Tensor | None,
    reduce: Callable[[Tensor], Tensor] | None = None,
    *,
    conv: Kernel = causal_conv,
    scan: Kernel = selective_scan,
) -> Tensor:
    """Everything in a Mamba mixer after its input projection.

    xz: [batch, length, 2 channels], u then z. conv_weight: [channels, width]. x_proj_weight: [rank + 2n, channels].
    dt_proj_weight: [channels, rank]. out_proj_weight: [hidden, channels]. A: [channels, n].
    reduce: sums x_proj's output over the tensor-parallel ranks, and likewise its gradient.
    Returns [batch, length, hidden].
    """
    rank, state_size = dt_proj_weight.shape[1], A.shape[1]
    x, z = xz.chunk(2, dim=-1)
    u = conv(x, conv_weight, conv_bias, documents)
    projected = F.linear(u, x_proj_weight)
    if reduce is not None:
        projected = reduce(projected)
    low_rank_delta, B, C = projected.split([rank, state_size, state_size], dim=-1)
    y = scan(u, F.linear(low_rank_delta, dt_proj_weight), A, B, C, D, z, delta_bias, documents)
    return F.linear(y, out_proj_weight)
