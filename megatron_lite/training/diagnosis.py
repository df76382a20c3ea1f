"""Name the layer in which numbers first stopped being finite."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_lite.training.batches import MicroBatch
from megatron_lite.training.engine.engine import Engine
from megatron_lite.training.totals import from_all_ranks


def first_bad_layer(engine: Engine, batch: list[MicroBatch], squared_norms: dict[str, Tensor]) -> str:
    """Collective. Runs the batch forward once more, watching every layer's output."""
    model, bad_outputs = engine.model, set()

    def watch(name: str, output: Tensor) -> None:
        if not output.isfinite().all():
            bad_outputs.add(name)

    watched_forward(engine, batch, model.layers, watch)
    bad_gradients = {name for name, square in squared_norms.items() if not square.isfinite()}
    findings = from_all_ranks((bad_outputs, bad_gradients))
    outputs, gradients = (sorted(set().union(*each), key=_position) for each in zip(*findings, strict=True))
    if outputs:
        return f"the first output that is not finite is that of {outputs[0]}"
    if gradients:  # the backward pass begins at the head
        return f"all outputs are finite, and the first gradient that is not is that of {gradients[-1]}"
    return "every layer's output and gradient is finite, but their sum is too large"


def watched_forward(
    engine: Engine, batch: list[MicroBatch], modules: list[torch.nn.Module], watch: Callable[[str, Any], None]
) -> None:
    """Collective. Evaluate a batch, and show `watch` the name and the output of each of those modules."""
    names = {module: name for name, module in engine.model.named_modules()}
    hooks = [each.register_forward_hook(lambda module, _, output: watch(names[module], output)) for each in modules]
    try:
        with torch.compiler.set_stance("force_eager"):
            engine.forward(batch)
    finally:
        for hook in hooks:
            hook.remove()


def _position(name: str) -> tuple[float, str]:
    block = re.match(r"blocks\.(\d+)", name)
    return int(block[1]) if block else -1 if name.startswith("embedding") else float("inf"), name
