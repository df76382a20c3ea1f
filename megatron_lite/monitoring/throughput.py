"""Turn the seconds of a step into tokens, FLOPs and utilisation."""

import re
from typing import NamedTuple

import torch

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.model import LanguageModel
from megatron_lite.model.adaptation import frozen_flops

PEAK_TFLOPS = {
    "GB200": 2500.0,
    "B200": 2250.0,
    "H200 NVL": 835.5,
    "H200": 989.5,
    "H100 NVL": 835.5,
    "H100 PCIe": 756.0,
    "H100": 989.5,
    "A100": 312.0,
    "L40S": 362.0,
    "A40": 149.7,
    "RTX 4090": 165.2,
    "RTX 3090": 71.0,
    "V100": 125.0,
    "MI300X": 1307.4,
}
"""The makers' dense 16-bit figures. A name that another begins with comes after it."""


class Flops(NamedTuple):
    """Per token and step."""

    model: float
    """One forward pass and one backward pass, which costs two."""
    hardware: float
    """The same, with what recomputation repeats."""


def flops_per_token(whole: LanguageModel, seq_length: int, layout: LayoutConfig) -> Flops:
    _, *blocks, head = (layer.flops_per_token(seq_length) for layer in whole.layers)
    model = 3 * (sum(blocks) + head) - frozen_flops(whole)
    repeats_matmuls = layout.checkpoint_activations and not layout.checkpoint_selectively
    return Flops(model, model + sum(blocks) * repeats_matmuls)


def peak_tflops(device_name: str) -> float | None:
    return next((peak for name, peak in PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", device_name, re.I)), None)


def device_peak_tflops(device: torch.device, dtype: torch.dtype) -> float | None:
    is_known = device.type == "cuda" and dtype != torch.float32
    return peak_tflops(torch.cuda.get_device_name(device)) if is_known else None


def speed_metrics(
    seconds: float, samples: int, tokens: int, flops: Flops, ranks: int, peak: float | None
) -> dict[str, float]:
    tokens_per_rank = tokens / seconds / ranks
    metrics = {
        "runtime/iteration_time": seconds,
        "runtime/steps_per_sec": 1 / seconds,
        "runtime/samples_per_sec": samples / seconds,
        "runtime/tokens_per_sec": tokens / seconds,
        "runtime/flops_per_sec_per_gpu": flops.hardware * tokens_per_rank,
    }
    if peak is not None:
        metrics["runtime/model_flops_utilization"] = 100 * flops.model * tokens_per_rank / (peak * 1e12)
        metrics["runtime/hardware_flops_utilization"] = 100 * flops.hardware * tokens_per_rank / (peak * 1e12)
    return metrics
