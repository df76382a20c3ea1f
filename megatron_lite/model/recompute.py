"""Activation checkpointing: keep a run of blocks' input, and compute the rest again for the backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.parallel.tensor import TensorParallel, all_gather


def recomputed(run: Callable[[Tensor], Tensor], x: Tensor, layout: LayoutConfig, tensor: TensorParallel) -> Tensor:
    selective = partial(create_selective_checkpoint_contexts, _keep_products)
    # With sequence parallelism the input is divided already.
    divide = layout.partition_activations and tensor.size > 1 and not tensor.sequence_parallel
    with _keeping_own_share(tensor) if divide else nullcontext():
        return checkpoint(
            run, x, use_reentrant=False, context_fn=selective if layout.checkpoint_selectively else noop_context_fn
        )


def _keep_products(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    costly = operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) or "attention" in str(operator)
    return CheckpointPolicy.MUST_SAVE if costly else CheckpointPolicy.PREFER_RECOMPUTE


def _keeping_own_share(tensor: TensorParallel) -> AbstractContextManager[None]:
    """Every rank holds the same residual stream, so each keeps a slice, and they join them when it is needed."""

    def pack(x: Tensor) -> tuple[Tensor, int]:
        rows = -(-len(x) // tensor.size)
        own = x.detach()[tensor.rank * rows : (tensor.rank + 1) * rows]
        return torch.cat([own, own.new_zeros(rows - len(own), *x.shape[1:])]), len(x)

    def unpack(packed: tuple[Tensor, int]) -> Tensor:
        share, rows = packed
        return all_gather(share, tensor.group)[:rows] if rows else share

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
