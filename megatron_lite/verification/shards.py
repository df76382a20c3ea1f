"""Join the ranks' shards into whole tensors. Every function here that takes an engine is collective."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.checkpoint import WEIGHT
from megatron_lite.parallel.sharding import Shape, Shard
from megatron_lite.training.engine.engine import Engine


def joined(engine: Engine, shape: Shape, owned: Iterable[Shard]) -> Tensor:
    """The whole tensor on every rank, in fp32. Exactly one rank must own each element."""
    whole = torch.zeros(shape, dtype=torch.float32, device=engine.device)
    for shard in owned:
        whole[shard.slices] = shard.data.to(engine.device)
    dist.all_reduce(whole)
    return whole


def joined_parameter(engine: Engine, name: str, shape: Shape, shards: list[Shard]) -> Tensor:
    return joined(engine, shape, shards if shards and engine.owns(name) else [])


def master_shards(engine: Engine, name: str, kind: str = WEIGHT) -> list[Shard]:
    zero_shard = engine.zero_shards.get(name)
    return _shards(engine, name, zero_shard.tensors[kind], zero_shard.start) if zero_shard else []


def gradient_shards(engine: Engine, name: str) -> list[Shard]:
    zero_shard = engine.zero_shards.get(name)
    return _shards(engine, name, zero_shard.gradient(), zero_shard.start) if zero_shard and zero_shard.gradient else []


def working_shards(engine: Engine, name: str) -> list[Shard]:
    """What the next forward pass will read. Between passes, ZeRO-3 holds only the small parameters in this form."""
    weight = engine.model.weights.get(name)
    return [] if weight is None else _shards(engine, name, weight.detach().view(-1), 0)


def _shards(engine: Engine, name: str, values: Tensor, start: int) -> list[Shard]:
    return engine.model.specs[name].shards(values.detach(), engine.mesh.axes, start)
