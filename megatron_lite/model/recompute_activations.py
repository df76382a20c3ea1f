"""Recompute the outputs of norms and activation functions in the backward pass, and keep only their inputs.

It is applied to a finished model, whose layers know nothing of it. On a CPU the extra passes cost little beside the
matmuls; docs/performance.md gives the memory that they save.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.config.precision import KernelConfig
from megatron_lite.model.activations import Activation
from megatron_lite.model.norms import Norm
from megatron_lite.model.stack import LanguageModel


def recompute_activations(model: LanguageModel, kernels: KernelConfig) -> None:
    """Does nothing under activation checkpointing or `compile`, which choose what to keep themselves."""
    if model.layout.checkpoint_activations or kernels.compile:
        return
    for layer in model.blocks.values():
        # By exact type: a subclass such as SplitNorm may communicate.
        cheap = [module for module in layer.modules() if type(module) in (Norm, Activation)]
        layer.forward = partial(_forward, layer.forward, cheap)


def _forward(forward: Callable[..., Tensor], cheap: list[nn.Module], *inputs: Any) -> Tensor:
    if not torch.is_grad_enabled():
        return forward(*inputs)
    sources: dict[torch.UntypedStorage, tuple[nn.Module, Tensor, int]] = {}

    def record(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if arguments:
            sources[output.untyped_storage()] = module, arguments[0].detach(), output._version

    def pack(saved: Tensor) -> Any:
        source = sources.get(saved.untyped_storage())
        if source and source[2] == saved._version:  # else it has been changed in place since
            return *source[:2], (saved.shape, saved.stride(), saved.storage_offset())
        # An output that kept itself would never be freed, and ZeRO-3 swaps the data of the parameter itself.
        return saved if saved.is_leaf else saved.detach()

    with ExitStack() as stack, torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
        stack.callback(sources.clear)  # autograd keeps `pack` alive
        for module in cheap:
            stack.enter_context(module.register_forward_hook(record))
        return forward(*inputs)


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    module, x, view = packed
    with torch.no_grad():
        return module(x).as_strided(*view)
