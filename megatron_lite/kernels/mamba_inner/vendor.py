"""mamba-ssm's fused mixer. It wants time as the last axis, and copies its input into that layout."""

from collections.abc import Callable

from mamba_ssm.ops.selective_scan_interface import mamba_inner_fn
from torch import Tensor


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
) -> Tensor:
    if documents is not None or reduce is not None:
        raise ValueError("mamba-ssm's mixer takes no documents and no `reduce`; declare them when selecting a kernel")
    return mamba_inner_fn(
        xz.mT,
        conv_weight[:, None],
        None if conv_bias is None else conv_bias.to(conv_weight.dtype),
        *(weight.to(xz.dtype) for weight in (x_proj_weight, dt_proj_weight, out_proj_weight)),
        out_proj_bias=None,
        A=A.float(),
        D=D.float(),
        delta_bias=delta_bias.float(),
        delta_softplus=True,
    )
