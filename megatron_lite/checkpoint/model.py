"""The model that a checkpoint holds, whole and in one process, whatever layout saved it."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from megatron_lite.checkpoint.merging import merged_weight
from megatron_lite.checkpoint.reader import Checkpoint
from megatron_lite.checkpoint.requirements import stored_model_config
from megatron_lite.config.model import ModelConfig
from megatron_lite.kernels import KernelSelector
from megatron_lite.model import Build, LanguageModel
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.notices import notice

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bfloat16": torch.bfloat16}

Weights = Callable[[str], Tensor]
"""Gives the whole tensor of a parameter, by its logical name. KeyError for a plain buffer that never changed."""


def stored_model(checkpoint: Checkpoint, for_training: bool = False) -> tuple[ModelConfig, Weights]:
    """The model's config, and its weights one at a time. Whatever uses a trained model reads it through this.

    Only a model that is meant `for_training` keeps the heads of multi-token prediction.
    """
    config = stored_model_config(checkpoint)
    if config.mtp_heads and not for_training:
        notice(f"the {config.mtp_heads} multi-token prediction head(s) of {checkpoint.path} are left out")
        config = config.with_keys(mtp_heads=0)
    for name, spec in LanguageModel(Build(config)).specs.items():
        if checkpoint.shapes.get(name) != spec.sharding.shape:
            raise CheckpointError(f"{checkpoint.path} holds no {name} of shape {list(spec.sharding.shape)}")

    def weights(name: str) -> Tensor:
        if name not in checkpoint.shapes:
            raise KeyError(name)
        return merged_weight(checkpoint, name)

    return config, weights


def plain_model(
    config: ModelConfig,
    weights: Weights,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    kernel_backends: Mapping[str, str] | None = None,
) -> LanguageModel:
    """An ordinary module in evaluation mode, with the fastest kernels that the device has, or those named."""
    kernels = KernelSelector(
        device, dtype, documents=True, forced=kernel_backends, must_be_fast=kernel_backends is not None
    )
    model = LanguageModel(Build(config, kernels, fusion=True))
    model.allocate(device, dtype)
    model.fill(weights)
    return model.eval()
