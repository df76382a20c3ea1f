"""The matmuls of a layer's experts: each run of rows is multiplied by a matrix of its own."""

from typing import Any

import torch

from megatron_lite.kernels.backend import (
    Backend,
    Example,
    Operation,
    Request,
    late,
    not_compiled,
    numba_backend,
    triton_backend,
    within,
)
from megatron_lite.kernels.grouped_matmul import reference
from megatron_lite.kernels.grouped_matmul.grouping import group_by_expert


def _example(draw: Example) -> dict[str, Any]:
    """The first and the last expert get no token, and the second gets all of them."""
    tokens, experts, top_k = draw.batch * draw.length, draw.need("example_experts", 7), draw.need("top_k", 2)
    multiple = draw.need("multiple", 64)
    inputs, outputs = draw.need("example_inputs", 3 * multiple), draw.need("example_outputs", 5 * multiple)
    others = draw.constant(tokens, experts - 3).topk(top_k - 1).indices + 2
    grouping = group_by_expert(torch.cat([others.new_ones(tokens, 1), others], dim=1), experts)
    return {
        "x": draw.normal(tokens * top_k if draw.need("combine") else tokens, inputs),
        "weight": draw.normal(experts, outputs, inputs, std=inputs**-0.5),
        "ends": grouping.ends,
        "sources": grouping.sources,
        "places": grouping.places,
        "scale": draw.normal(tokens * top_k, fp32=True) if draw.need("combine") else None,
    }


def _has_cutlass_kernel(request: Request) -> str | None:
    """Elsewhere `grouped_mm` reads the groups' sizes on the host, and loops."""
    if request.dtype != torch.bfloat16:
        return "takes only bf16"
    if torch.version.hip or torch.cuda.get_device_capability(request.device)[0] not in (9, 10):
        return "needs a Hopper or a data-centre Blackwell GPU"
    return "takes only widths that are multiples of 8" if request.need("multiple", 8) % 8 else None


def _stalls_no_graph(request: Request) -> str | None:
    is_stalled = request.compiled and request.device.type == "cuda"
    return "would wait for the GPU inside torch.compile's graph" if is_stalled else None


def _load(backend: str) -> Any:
    return late("grouped_matmul.fused", "grouped_matmul", backend=backend)


OPERATION = Operation(
    "grouped_matmul",
    reference.grouped_matmul,
    (
        Backend("torch", _load("torch"), "cuda", (_has_cutlass_kernel, within("groups", 1, 1023, "count of experts"))),
        triton_backend(_load("triton")),
        numba_backend(_load("numba")),
        Backend("loop", _load("loop"), limits=(_stalls_no_graph,), plain=True),
    ),
    _example,
    reference_limits=(not_compiled,),
)
