"""The weighted mean of several checkpoints' models, one tensor at a time."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.checkpoint.model import stored_model
from megatron_lite.config.model import ModelConfig
from megatron_lite.data import Tokenizer
from megatron_lite.interop.output import new_folder, write_base_model
from megatron_lite.model import Build, LanguageModel
from megatron_lite.utils.errors import CheckpointError, UserError
from megatron_lite.utils.notices import notice

FILE_BYTES = 32 << 20
"""Tensors wait in memory until they fill a file, so the files are small."""


def average(paths: Sequence[str], out: Path, weights: Sequence[float] | None = None, ema: bool = False) -> None:
    """Adapters are merged first, since the mean of two products is not the product of the means."""
    shares = _shares(weights or [1.0] * len(paths), len(paths))
    checkpoints = [Checkpoint.open(path, ema) for path in paths]
    have_same_heads = len({each.config.get("mtp_heads", 0) for each in checkpoints}) == 1
    configs, readers = zip(*(stored_model(each, for_training=have_same_heads) for each in checkpoints), strict=True)
    _check_same_model(checkpoints, configs)
    tokenizer = _common_tokenizer(checkpoints)
    if len(checkpoints) == 1 and not ema:
        notice(f"there is only one checkpoint, {checkpoints[0].path}. To average a run's steps, name each one's folder")
    initial_buffers = LanguageModel(Build(configs[-1])).plain_buffers()

    def mean(name: str) -> Tensor:
        if not any(name in each.shapes for each in checkpoints):
            raise KeyError(name)  # a buffer that no run has changed
        result, total = None, 0.0
        for checkpoint, read, share in zip(checkpoints, readers, shares, strict=True):
            if not share:
                continue
            values = read(name) if name in checkpoint.shapes else initial_buffers[name].clone()
            if values.is_floating_point():
                values = values.to(torch.promote_types(values.dtype, torch.float32))
            total += share
            if result is None or not values.is_floating_point():  # of a counter, the last one is kept
                result = values
            elif result.shape != values.shape:
                raise CheckpointError(f"{name} has another shape in {checkpoint.path}, so it has no mean")
            else:  # a running mean leaves a frozen weight exactly as it is
                result.lerp_(values.to(result.dtype), share / total)
            del values
        assert result is not None
        return result

    sources = [
        {
            "checkpoint": os.path.abspath(each.path),
            "step": each.step,
            "run_id": each.state.get("run_id"),
            "weight": share,
            **({"ema": True} if ema else {}),
        }
        for each, share in zip(checkpoints, shares, strict=True)
    ]
    config = configs[-1].with_keys(reinitialize=())
    keys, prepend_bos = config.model_dump(mode="json"), checkpoints[-1].config.get("prepend_bos")
    with new_folder(out) as scratch:
        state = {"averaged": sources}
        write_base_model(scratch, out, config, keys, mean, tokenizer, prepend_bos, state=state, file_bytes=FILE_BYTES)


def _shares(weights: Sequence[float], count: int) -> list[float]:
    if len(weights) != count:
        raise UserError(f"--weights has {len(weights)} numbers for {count} checkpoints. Give one for each.")
    if not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
        raise UserError("--weights must be finite and not negative, and one at least must be above 0.")
    return [weight / sum(weights) for weight in weights]


def _check_same_model(checkpoints: Sequence[Checkpoint], configs: Sequence[ModelConfig]) -> None:
    first = configs[0].function()
    for checkpoint, config in zip(checkpoints[1:], configs[1:], strict=True):
        other = config.function()
        if keys := [key for key in first | other if first.get(key) != other.get(key)]:
            differences = "; ".join(f"{key} is {first.get(key)} and {other.get(key)}" for key in keys)
            raise CheckpointError(
                f"{checkpoints[0].path} and {checkpoint.path} hold different models ({differences}), "
                "so they have no mean. Average checkpoints of one model"
            )


def _common_tokenizer(checkpoints: Sequence[Checkpoint]) -> Tokenizer | None:
    found = [(each, tokenizer) for each in checkpoints if (tokenizer := each.load_tokenizer()) is not None]
    for checkpoint, tokenizer in found[1:]:
        if tokenizer.fingerprint != found[0][1].fingerprint:
            raise CheckpointError(
                f"{found[0][0].path} and {checkpoint.path} have different tokenizers, so their embeddings have no "
                "mean. Average checkpoints with one tokenizer"
            )
    return found[-1][1] if found else None
