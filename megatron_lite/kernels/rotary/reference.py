import torch
from torch import Tensor

from megatron_lite.kernels.tensors import widened


def rotary(x: Tensor, cos: Tensor, sin: Tensor, adjacent: bool) -> Tensor:
    """Rotate the first r dimensions of each head in pairs: (2i, 2i + 1) if `adjacent`, else (i, i + r/2).

    x: [batch, length, heads, d]. cos, sin: [length, r/2], which get no gradient. Returns the shape of x.
    """
    rotated_size = 2 * cos.shape[1]
    turning, fixed = x.split([rotated_size, x.shape[-1] - rotated_size], dim=-1)
    pair_axis, pair_shape = (-1, (cos.shape[1], 2)) if adjacent else (-2, (2, cos.shape[1]))
    a, b = widened(turning).unflatten(-1, pair_shape).unbind(pair_axis)
    cos, sin = cos[:, None], sin[:, None]
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=pair_axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), fixed], dim=-1) if fixed.numel() else turned.to(x.dtype)
