"""mamba-ssm's selective scan. It wants time as the last axis, and copies its inputs into that layout."""

from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
from torch import Tensor

from megatron_lite.kernels.selective_scan import fused


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    z: Tensor,
    delta_bias: Tensor,
    documents: Tensor | None,
    state: Tensor | None = None,
) -> Tensor:
    if state is not None or documents is not None:  # it has no argument for either
        return fused.selective_scan(u, delta, A, B, C, D, z, delta_bias, documents, state, backend="triton")
    u, delta, B, C, z = (each.to(u.dtype).mT for each in (u, delta, B, C, z))
    return selective_scan_fn(u, delta, A.float(), B, C, D.float(), z, delta_bias.float(), delta_softplus=True).mT
