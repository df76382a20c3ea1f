"""`compile: true`: each layer is one graph, whose kernels depend on the config alone, so that a resumed run repeats."""

from typing import Any

import torch

from megatron_lite.model import LanguageModel
from megatron_lite.model.activation_checkpointing import selectively_checkpointed

_MOST_GRAPHS = 32  # of one function: each type of layer has one for training and one for evaluation


def compile_layers(model: LanguageModel, lengths: int = 1) -> None:
    """Each of a curriculum's `lengths` gets graphs of its own."""
    layout = model.layout
    # Inductor would choose the order of its sums by timing. Tracing resets the global form of this option.
    options: dict[str, Any] = {"deterministic": True}
    if model.tp.size > 1:  # that pass may move a weight gradient's matmul out from beside its collective
        options["reorder_for_peak_memory"] = False
    if layout.checkpoint_selectively:
        model.layout = layout.model_copy(update={"checkpoint_activations": False})  # the layers do it themselves
    dynamo = torch._dynamo.config
    dynamo.recompile_limit = max(dynamo.recompile_limit, _MOST_GRAPHS * lengths)
    dynamo.accumulated_recompile_limit = max(dynamo.accumulated_recompile_limit, _MOST_GRAPHS * lengths)
    for depth, layer in model.blocks.items():  # not `__call__`, where ZeRO-3 has its hooks
        forward = selectively_checkpointed(layer.forward) if layout.checkpoint_selectively else layer.forward
        has_experts = any(each.expert_count for each in model.config.layers[int(depth)].sublayers)
        is_whole = not (has_experts and layout.expert_size > 1)  # the all-to-alls run between two graphs
        # Static shapes: else the training graph would depend on whether an evaluation had come before it.
        layer.forward = torch.compile(forward, fullgraph=is_whole, dynamic=False, options=options)
