import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.tensors import check_decoding_state, document_starts, widened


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
    """Mamba's recurrence, one token at a time, with its skip connection and gate.

        step = softplus(delta + delta_bias)
        h[t] = exp(step[t] A) h[t-1] + step[t] u[t] B[t]       (h[t-1] counts as 0 where a document starts)
        y[t] = (h[t] . C[t] + D u[t]) silu(z[t])

    u, delta, z: [batch, length, channels]. A: [channels, n], negative. B, C: [batch, length, n].
    D, delta_bias: [channels]. documents: [batch, length].
    state: [batch, channels, n], the first h, overwritten with the last. Returns [batch, length, channels].
    """
    x, B, C = widened(u), widened(B), widened(C)
    steps = F.softplus(widened(delta) + delta_bias)
    starts = None if documents is None else document_starts(documents)
    if state is not None:
        check_decoding_state(state, len(u), *A.shape)
    h = x.new_zeros(len(u), *A.shape) if state is None else state

    outputs = []
    for t, (step, x_t, B_t, C_t) in enumerate(zip(*(each.unbind(1) for each in (steps, x, B, C)), strict=True)):
        if starts is not None:
            h = h.masked_fill(starts[:, t, None, None], 0.0)
        h = torch.exp(step[..., None] * A) * h + (step * x_t)[..., None] * B_t[:, None]
        outputs.append((h * C_t[:, None]).sum(-1))
    if state is not None:
        state.copy_(h)
    return ((torch.stack(outputs, 1) + D * x) * F.silu(widened(z))).to(u.dtype)
