"""A Mamba mixer on our own kernels, which keeps little more than its input for the backward pass.

The convolution's output and delta are cheap to recompute, and the scan's backward pass rebuilds y in passing.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.causal_conv.fused import conv_backward, conv_forward
from megatron_lite.kernels.selective_scan.fused import scan_backward, scan_forward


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
    backend: str,
) -> Tensor:
    projections = (weight.to(xz.dtype) for weight in (x_proj_weight, dt_proj_weight, out_proj_weight))
    return _MambaInner.apply(xz, conv_weight, conv_bias, *projections, A, D, delta_bias, documents, reduce, backend)


def _low_rank_delta_B_C(projected: Tensor, A: Tensor) -> list[Tensor]:
    return projected.split([projected.shape[-1] - 2 * A.shape[1], A.shape[1], A.shape[1]], dim=-1)


def _weight_gradient(grad_output: Tensor, inputs: Tensor) -> Tensor:
    return grad_output.flatten(0, 1).T @ inputs.flatten(0, 1)


class _MambaInner(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        xz: Tensor,
        conv_weight: Tensor,
        conv_bias: Tensor | None,
        x_proj: Tensor,
        dt_proj: Tensor,
        out_proj: Tensor,
        A: Tensor,
        D: Tensor,
        delta_bias: Tensor,
        documents: Tensor | None,
        reduce: Callable[[Tensor], Tensor] | None,
        backend: str,
    ) -> Tensor:
        x, z = xz.chunk(2, dim=-1)
        u = conv_forward(x, conv_weight, conv_bias, documents, backend)
        projected = F.linear(u, x_proj) if reduce is None else reduce(F.linear(u, x_proj))
        low_rank_delta, B, C = _low_rank_delta_B_C(projected, A)
        delta = F.linear(low_rank_delta, dt_proj)
        y, states = scan_forward(u, delta, A, B, C, D, z, delta_bias, documents, None, backend)
        ctx.reduce, ctx.backend = reduce, backend
        ctx.save_for_backward(
            xz, projected, states, documents, conv_weight, conv_bias, x_proj, dt_proj, out_proj, A, D, delta_bias
        )
        return F.linear(y, out_proj)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        xz, projected, states, documents, *parameters = ctx.saved_tensors
        conv_weight, conv_bias, x_proj, dt_proj, out_proj, A, D, delta_bias = parameters
        grad_xz, channels = xz.new_empty(xz.shape), len(A)
        x, z = xz.chunk(2, dim=-1)
        u = conv_forward(x, conv_weight, conv_bias, documents, ctx.backend)
        low_rank_delta, B, C = _low_rank_delta_B_C(projected, A)
        y, grad_u, grad_delta, grad_A, grad_B, grad_C, grad_D, grad_delta_bias = scan_backward(
            *(u, F.linear(low_rank_delta, dt_proj), A, B, C, D, z, delta_bias, documents, states),
            *(grad_output @ out_proj, grad_xz[..., channels:], ctx.backend),
        )
        grad_projected = torch.cat([grad_delta @ dt_proj, grad_B, grad_C], dim=-1)
        if ctx.reduce is not None:  # a sum over ranks is its own adjoint
            grad_projected = ctx.reduce(grad_projected)
        grad_u.flatten(0, 1).addmm_(grad_projected.flatten(0, 1), x_proj)
        grad_conv_weight, grad_conv_bias = conv_backward(
            x, conv_weight, conv_bias, documents, grad_u, grad_xz[..., :channels], ctx.backend
        )
        return (
            grad_xz,
            grad_conv_weight.to(conv_weight.dtype),
            None if conv_bias is None else grad_conv_bias.to(conv_bias.dtype),
            _weight_gradient(grad_projected, u),
            _weight_gradient(grad_delta, low_rank_delta),
            _weight_gradient(grad_output, y),
            *(grad_A, grad_D, grad_delta_bias, None, None, None),
        )
