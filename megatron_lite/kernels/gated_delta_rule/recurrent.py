"""The gated delta rule on our Numba kernels, as custom operations."""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.backend import kernels_of
from megatron_lite.kernels.gated_delta_rule import chunked
from megatron_lite.kernels.gated_delta_rule.inputs import checked_inputs
from megatron_lite.kernels.gated_delta_rule.reference import EPSILON
from megatron_lite.kernels.rms_norm.fused import rms_norm
from megatron_lite.kernels.tensors import document_starts, with_dense_rows

_SMALLEST_EXPONENT = -40.0  # far below fp32's precision, and far above the denormal numbers


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    documents: Tensor | None,
    state: Tensor | None = None,
) -> Tensor:
    if state is not None:  # the kernels start from an empty state
        return chunked.gated_delta_rule(q, k, v, log_decay, beta, documents, state)
    size = k.shape[3]
    # Unit length is an RMS norm with a gain of 1 / sqrt(size), and a query gets that gain twice.
    q, k = (
        rms_norm(each.float(), torch.full((size,), gain, device=each.device), EPSILON / size)
        for each, gain in ((q, 1 / size), (k, size**-0.5))
    )
    return _forward(q, k, v, log_decay.float(), beta.float(), documents)[0]


def _outputs(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """y, the errors and the decays."""
    return v.new_empty(v.shape), k.new_empty(v.shape), log_decay.new_empty(log_decay.shape)


@torch.library.custom_op("megatron_lite::numba_delta_rule", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, log_decay, beta, numbers = checked_inputs(q, k, v, log_decay, beta, documents)
    y, errors, decays = _outputs(q, k, v, log_decay)
    decays.copy_(log_decay).clamp_min_(_SMALLEST_EXPONENT).exp_().masked_fill_(document_starts(numbers)[..., None], 0)
    kernels_of(__package__, "numba").forward(q, k, v, decays, beta, y, errors)
    return y, errors, decays


@torch.library.custom_op("megatron_lite::numba_delta_rule_backward", mutates_args=())
def _backward(q: Tensor, k: Tensor, decays: Tensor, beta: Tensor, errors: Tensor, grad_y: Tensor) -> list[Tensor]:
    return kernels_of(__package__, "numba").backward(*map(with_dense_rows, (q, k, decays, beta, errors, grad_y)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (q, k, _, _, beta, _), (_, errors, decays) = inputs, output
    ctx.save_for_backward(q, k, decays, beta, errors)
    ctx.mark_non_differentiable(errors, decays)
    ctx.set_materialize_grads(False)


_forward.register_fake(_outputs)
_backward.register_fake(
    lambda q, k, decays, beta, errors, _: [each.new_empty(each.shape) for each in (q, k, errors, decays, beta)]
)
_forward.register_autograd(lambda ctx, grad_y, *_: (*_backward(*ctx.saved_tensors, grad_y), None), setup_context=_save)
