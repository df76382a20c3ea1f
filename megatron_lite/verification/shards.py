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
    for block in owned:
        whole[block.slices] = block.data.to(engine.device)
    dist.all_reduce(whole)
    return whole


def joined_parameter(engine: Engine, name: str, shape: Shape, blocks: list[Shard]) -> Tensor:
    return joined(engine, shape, blocks if blocks and engine.owns(name) else [])


def master_blocks(engine: Engine, name: str) -> list[Shard]:
    fragment = engine.fragments.get(name)
    return _blocks(engine, name, fragment.tensors[WEIGHT], fragment.start) if fragment else []


def gradient_blocks(engine: Engine, name: str) -> list[Shard]:
    fragment = engine.fragments.get(name)
    return _blocks(engine, name, fragment.gradient(), fragment.start) if fragment and fragment.gradient else []


def working_blocks(engine: Engine, name: str) -> list[Shard]:
    """What the next forward pass will read. Between passes, ZeRO-3 holds only the small parameters in this form."""
    weight = engine.model.weights.get(name)
    return [] if weight is None else _blocks(engine, name, weight.detach().view(-1), 0)


def _blocks(engine: Engine, name: str, values: Tensor, start: int) -> list[Shard]:
    tp = engine.mesh.tp
    return list(engine.model.specs[name].sharding.blocks(values.detach(), tp.rank, tp.size, start))
