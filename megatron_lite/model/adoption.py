"""Let a block type be written with ordinary PyTorch modules, such as `nn.Linear`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Generator, Tensor, nn

from megatron_lite.config.optimization import ParameterKind
from megatron_lite.errors import ConfigError
from megatron_lite.model.build import Build, ParameterSpec
from megatron_lite.parallel.sharding import Sharding

BlockType = Callable[[Build], nn.Module]


def adopted(name: str, block_type: BlockType, build: Build) -> nn.Module:
    """Build a block, and declare for it what it has not: its parameters are whole on every rank, and start from the
    values that its own constructor gives them under the run's seed."""
    block = _seeded(block_type, build, seed=build.depth)  # any buffers come out the same on all ranks
    for path, weight in block.named_parameters():
        if "spec" in vars(weight):
            continue
        if build.tensor.sequence_parallel:
            raise ConfigError(
                f"the block type '{name}' has an ordinary parameter, {path}, which under sequence_parallel would see "
                "only some of the tokens. Turn that off, or use the layers of megatron_lite.model.linear"
            )
        if weight.dim() == 0:
            raise ConfigError(f"the block type '{name}' has a parameter without axes, {path}. Give it the shape (1,)")
        kind: ParameterKind = "matrix" if weight.dim() > 1 else "bias" if path.endswith("bias") else "norm"
        draw = partial(_draw, block_type, build, path)
        vars(weight)["spec"] = ParameterSpec(Sharding(tuple(weight.shape)), draw, kind)
        weight.data = torch.empty(0)
    if not hasattr(block, "flops_per_token"):
        shapes = [vars(weight)["spec"].sharding for weight in block.parameters()]
        flops = sum(2 * each.numel for each in shapes if len(each.shape) > 1)
        vars(block)["flops_per_token"] = lambda seq_length: flops
    return block


def _draw(block_type: BlockType, build: Build, path: str, values: Tensor, generator: Generator) -> None:
    values.copy_(_seeded(block_type, build, generator.initial_seed()).get_parameter(path).detach())


def _seeded(block_type: BlockType, build: Build, seed: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return block_type(build)
