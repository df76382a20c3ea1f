"""Hold a run that resumes from a checkpoint to the one that saved it and went on."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from megatron_lite.checkpoint import WEIGHT
from megatron_lite.training.trainer import Trainer
from megatron_lite.verification.steps import logged, train_until_update
from megatron_lite.verification.tolerances import Measurement


class ResumedStep(NamedTuple):
    """One rank's view of the state at the checkpoint, and of the step after it."""

    state: dict[tuple[str, ...], Any]
    step: int
    loss: float
    weights: list[Tensor]
    update_size: float


def go_on(trainer: Trainer) -> ResumedStep:
    state: dict[tuple[str, ...], Any] = {(key,): value for key, value in trainer.state.model_dump(mode="json").items()}
    for name, kind, _, shard in trainer.engine.named_shards():
        values = shard.data.cpu().contiguous().view(torch.uint8).numpy()
        state[name, kind, str(shard.offset)] = xxhash.xxh3_64_intdigest(values.data)
    before = _own_weights(trainer)
    train_until_update(trainer)
    after = _own_weights(trainer)
    loss = logged(trainer, f"train/{trainer.job.objective.main_metric}") if dist.get_rank() == 0 else 0.0
    return ResumedStep(state, trainer.state.optimizer_updates, loss, after, _distance(before, after))


def compare_continuations(expected: ResumedStep, resumed: ResumedStep) -> list[Measurement]:
    """The state must come back bit for bit. The step may differ a little, since some GPU kernels add in any order."""
    step, rank = expected.step, dist.get_rank()
    changed = [key[0] for key, value in expected.state.items() if resumed.state.get(key) != value]
    distance = _distance(expected.weights, resumed.weights)
    return [
        Measurement("resumed_state", next(iter(changed), ""), step, rank, len(changed), 1.0),
        Measurement("resumed_loss", "", step, rank, abs(resumed.loss - expected.loss), 1.0),
        Measurement("resumed_update", "", step, rank, distance, expected.update_size),
    ]


def _own_weights(trainer: Trainer) -> list[Tensor]:
    return [shard.data.to("cpu", copy=True) for shard in trainer.engine.named_shards() if shard.kind == WEIGHT]


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    return sum(float((one.float() - other).abs_().sum()) for one, other in zip(first, second, strict=True))
