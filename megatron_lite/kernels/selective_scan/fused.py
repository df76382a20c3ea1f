"""The selective scan as custom operations. `backend` is "numba" or "triton".

Only the state at the start of each chunk of tokens is kept; the backward pass recomputes the rest.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.backend import kernels_of
from megatron_lite.kernels.selective_scan import TRITON_CHUNK
from megatron_lite.kernels.tensors import (
    blocks,
    check_decoding_state,
    check_shapes,
    document_numbers,
    fp32_parameter,
    with_dense_rows,
)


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
    *,
    backend: str,
) -> Tensor:
    if state is not None:
        check_decoding_state(state, len(u), *A.shape)
    y, states = scan_forward(u, delta, A, B, C, D, z, delta_bias, documents, state, backend)
    if state is not None:
        state.copy_(states[:, -1].mT)
    return y


def _for_kernel(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    z: Tensor,
    delta_bias: Tensor,
    documents: Tensor | None,
) -> tuple[Tensor, ...]:
    """The same arguments with dense rows and fp32 parameters, and A as [n, channels]."""
    batch, length, channels = u.shape
    state_size = A.shape[1]
    check_shapes(
        delta=(delta, u.shape),
        A=(A, (channels, state_size)),
        B=(B, (batch, length, state_size)),
        C=(C, (batch, length, state_size)),
        D=(D, (channels,)),
        z=(z, u.shape),
        delta_bias=(delta_bias, (channels,)),
        documents=(documents, (batch, length)),
    )
    u, delta, B, C, z = map(with_dense_rows, (u, delta, B, C, z))
    A, D, delta_bias = map(fp32_parameter, (A.T, D, delta_bias))
    return u, delta, A, B, C, D, z, delta_bias, document_numbers(documents, u)


def _forward_outputs(u: Tensor, A: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    batch, length, channels = u.shape
    chunks = blocks(length, TRITON_CHUNK if backend == "triton" else kernels_of(__package__, backend).CHUNK)
    return u.new_empty(u.shape), u.new_empty(batch, chunks + 1, A.shape[1], channels, dtype=torch.float32)


@torch.library.custom_op("megatron_lite::scan_forward", mutates_args=())
def scan_forward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    z: Tensor,
    delta_bias: Tensor,
    documents: Tensor | None,
    first_state: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Returns y, and the fp32 states before each chunk and after the last: [batch, chunks + 1, n, channels]."""
    y, states = _forward_outputs(u, A, backend)
    states[:, 0] = 0 if first_state is None else first_state.mT
    kernels_of(__package__, backend).forward(_for_kernel(u, delta, A, B, C, D, z, delta_bias, documents), y, states)
    return y, states


scan_forward.register_fake(lambda u, delta, A, *others: _forward_outputs(u, A, others[-1]))


@torch.library.custom_op("megatron_lite::scan_backward", mutates_args=("grad_z",))
def scan_backward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    z: Tensor,
    delta_bias: Tensor,
    documents: Tensor | None,
    states: Tensor,
    grad_y: Tensor,
    grad_z: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Fills grad_z. Returns y, which is recomputed anyway, and the gradients of u, delta, A, B, C, D and delta_bias."""
    check_shapes(grad_y=(grad_y, u.shape), grad_z=(grad_z, u.shape))
    y, grad_u, grad_delta = (like.new_empty(u.shape) for like in (u, u, delta))
    grad_A, grad_B_and_C, grad_D_and_bias = kernels_of(__package__, backend).backward(
        _for_kernel(u, delta, A, B, C, D, z, delta_bias, documents),
        *(states, with_dense_rows(grad_y), y, grad_u, grad_delta, grad_z),
    )
    small = zip((A, B, C, D, delta_bias), (grad_A.T, *grad_B_and_C, *grad_D_and_bias), strict=True)
    grad_A, grad_B, grad_C, grad_D, grad_bias = (like.new_empty(like.shape).copy_(each) for like, each in small)
    return y, grad_u, grad_delta, grad_A, grad_B, grad_C, grad_D, grad_bias


@scan_backward.register_fake
def _(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, bias: Tensor, *_: Any) -> Any:
    return tuple(like.new_empty(like.shape) for like in (u, u, delta, A, B, C, D, bias))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, _, ctx.backend = inputs
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_y: Tensor, _: None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    grad_z = saved[6].new_empty(grad_y.shape)
    _, *gradients, grad_delta_bias = scan_backward(*saved, grad_y, grad_z, ctx.backend)
    return *gradients, grad_z, grad_delta_bias, None, None, None


scan_forward.register_autograd(_gradients, setup_context=_save)
