"""What the Numba and the Triton kernels both require of their inputs."""

from torch import Tensor

from megatron_lite.kernels.tensors import check_shapes


def check_inputs(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor | None, documents: Tensor | None
) -> None:
    (batch, length, heads, head_size), (groups, state_size) = x.shape, B.shape[2:]
    check_shapes(
        x=(x, (batch, length, heads - heads % groups, head_size)),
        dt=(dt, (batch, length, heads)),
        A=(A, dt.shape if dt_bias is None else (heads,)),
        B=(B, (batch, length, groups, state_size)),
        C=(C, B.shape),
        D=(D, (heads,)),
        dt_bias=(dt_bias, (heads,)),
        documents=(documents, (batch, length)),
    )
