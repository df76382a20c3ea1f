"""causal-conv1d's kernel, in its channels-last layout: the only one that takes document boundaries."""

import torch
import torch.nn.functional as F
from causal_conv1d import causal_conv1d_fn
from torch import Tensor


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, documents: Tensor | None) -> Tensor:
    # It moves 8 channels at a time, so their number, the strides and the start must all be multiples of 8.
    channels = x.shape[2]
    if padding := -channels % 8:
        x, weight = F.pad(x, (0, padding)), F.pad(weight, (0, 0, 0, padding))
        bias = None if bias is None else F.pad(bias, (0, padding))
    if x.stride(2) != 1 or x.stride(0) % 8 or x.stride(1) % 8 or x.storage_offset() % 8:
        x = x.clone(memory_format=torch.contiguous_format)
    bias, documents = None if bias is None else bias.to(weight.dtype), None if documents is None else documents.int()
    y = causal_conv1d_fn(x.mT, weight, bias, seq_idx=documents, activation="silu").mT
    return y[..., :channels] if padding else y
