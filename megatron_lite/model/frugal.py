"""Keep the input of a norm or an activation for the backward pass, and not its output as well.

That spares up to half of a transformer block's activations. On a CPU such a pass costs little beside the products.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Layer = Callable[[Tensor], Tensor]
Chain = Callable[[Layer, Layer, Tensor], Tensor]
"""Takes `cheap`, `costly` and `x`, and returns `costly(cheap(x))`."""


def keeping_both(cheap: Layer, costly: Layer, x: Tensor) -> Tensor:
    return costly(cheap(x))


def keeping_the_input(cheap: Layer, costly: Layer, x: Tensor) -> Tensor:
    between = cheap(x)
    if not torch.is_grad_enabled():
        return costly(between)
    storage, x = id(between.untyped_storage()), x.detach()

    def pack(saved: Tensor) -> Any:
        if id(saved.untyped_storage()) == storage:
            return saved.shape, saved.stride(), saved.storage_offset()
        # An output that kept itself would never be freed, and ZeRO-3 swaps the data of the parameter itself.
        return saved if saved.is_leaf else saved.detach()

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        with torch.no_grad():
            return cheap(x).as_strided(*packed)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return costly(between)
