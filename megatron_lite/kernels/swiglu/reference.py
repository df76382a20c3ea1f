import torch.nn.functional as F
from torch import Tensor


def swiglu(x: Tensor) -> Tensor:
    """first half * silu(second half). x: [..., 2 width]. Returns [..., width]."""
    value, gate = x.chunk(2, dim=-1)
    return value * F.silu(gate)
