import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.tensors import widened


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, documents: Tensor | None) -> Tensor:
    """silu(depthwise convolution over the current and earlier tokens of the same document).

    x: [batch, length, channels]. weight: [channels, width], whose last column meets the current token.
    bias: [channels]. documents: [batch, length]. Returns [batch, length, channels].
    """
    length, width = x.shape[1], weight.shape[1]
    padded = F.pad(widened(x), (0, 0, width - 1, 0))
    total = padded[:, width - 1 :] * weight[:, -1]
    for tap in range(width - 1):
        earlier = padded[:, tap : tap + length]
        if documents is not None:
            same_document = F.pad(documents, (width - 1, 0))[:, tap : tap + length] == documents
            earlier = earlier.where(same_document[..., None], 0.0)
        total = total + earlier * weight[:, tap]
    return F.silu(total if bias is None else total + bias).to(x.dtype)
