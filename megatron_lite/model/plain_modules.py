"""Let a layer type be written with ordinary PyTorch modules, such as `nn.Linear`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor, nn

from megatron_lite.model.build import Build
from megatron_lite.model.context import Context
from megatron_lite.model.initialization import Initializer
from megatron_lite.model.linear import matmul_flops
from megatron_lite.model.parameters import ParameterRole, ParameterSpec
from megatron_lite.parallel.context import ContextParallel
from megatron_lite.parallel.tensor import TensorParallel
from megatron_lite.utils.errors import ConfigError, UserError

Constructor = Callable[[Build[Any]], nn.Module]


def with_declared_parameters(name: str, constructor: Constructor) -> Constructor:
    """Give a type's plain `nn.Parameter`s a spec: they are replicated on every tensor-parallel rank, and
    start from the values that its own constructor gives them under the run's seed."""

    def construct(build: Build[Any]) -> nn.Module:
        module = _seeded(constructor, build, seed=build.depth)  # any buffers come out the same on all ranks
        plain = {path: weight for path, weight in module.named_parameters() if "spec" not in vars(weight)}
        source = _InitialValues(constructor, build, list(plain))
        for path, weight in plain.items():
            _check(name, path, weight, build)
            owner, init = module.get_submodule(path.rpartition(".")[0]), source.initializer(path)
            role, seeded_as = _role(owner, path, weight), f"{name} {build.depth}"
            vars(weight)["spec"] = ParameterSpec(tuple(weight.shape), {}, init, role, seeded_as=seeded_as)
            if weight.dim() > 1:
                vars(owner)["matmul_flops"] = vars(owner).get("matmul_flops", 0) + 2 * weight.numel()
            weight.data = torch.empty(0)
        if not hasattr(module, "flops_per_token"):
            vars(module)["flops_per_token"] = lambda seq_length: matmul_flops(module)
        if build.layout.context_size > 1 and not getattr(build.config, "supports_context_parallel", False):
            module.forward = partial(_on_whole_rows, name, module.forward, build.tp)
        module.register_forward_hook(partial(_check_output, name))
        return module

    return construct


def _on_whole_rows(
    name: str, forward: Callable[..., Tensor], tp: TensorParallel, x: Tensor, context: Context
) -> Tensor:
    """For a type that knows nothing of context parallelism: each rank runs it on whole rows, and keeps its own part."""
    cp, (batch, length) = context.cp, context.shape
    if cp.size == 1:
        return forward(x, context)

    def rows(stream: Tensor) -> Tensor:
        return (tp.all_gather(stream) if tp.sequence_parallel else stream).unflatten(0, (batch, -1))

    whole = replace(context, shape=(batch, cp.size * length), cp=ContextParallel(), statistics={})
    x = tp.local_tokens(cp.gather(rows(x)).flatten(0, 1))
    _check_output(name, None, (x,), y := forward(x, whole))
    for buffer, values in whole.statistics.items():  # every rank has counted all the tokens
        context.add_statistics(buffer, values * (cp.rank == 0))
    return tp.local_tokens(cp.own_tokens(rows(y)).flatten(0, 1))


def _check_output(name: str, module: nn.Module | None, inputs: tuple[Any, ...], output: object) -> None:
    """Else the residual connection would fail far from the user's code, or broadcast in silence."""
    if not isinstance(output, Tensor) or output.shape != inputs[0].shape:
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise UserError(
            f"the type '{name}' returns {found}. Its forward must return one tensor of its input's shape, "
            f"[batch x length, hidden], which here is {list(inputs[0].shape)}"
        )


def _role(owner: nn.Module, path: str, weight: nn.Parameter) -> ParameterRole:
    if weight.dim() == 1:
        return "bias" if path.endswith("bias") else "norm"
    return "convolution" if isinstance(owner, nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d) else "matrix"


def _check(name: str, path: str, weight: nn.Parameter, build: Build[Any]) -> None:
    if build.tp.sequence_parallel:
        raise ConfigError(
            f"the type '{name}' has an ordinary parameter, {path}, which under sequence_parallel would see only some "
            "of the tokens. Turn that off, or use megatron_lite.ColumnLinear, RowLinear and declare"
        )
    if weight.dim() == 0:
        raise ConfigError(f"the type '{name}' has a parameter without axes, {path}. Give it the shape (1,)")


class _InitialValues:
    """One run of the constructor serves all of a layer's parameters. Each value is freed once it has been taken."""

    def __init__(self, constructor: Constructor, build: Build[Any], paths: list[str]) -> None:
        self._constructor, self._build, self._paths = constructor, build, paths
        self._values: dict[tuple[int, str], Tensor] = {}

    def initializer(self, path: str) -> Initializer:
        def fill(values: Tensor, generator: Generator) -> None:
            seed = generator.initial_seed()
            if (seed, path) not in self._values:
                module = _seeded(self._constructor, self._build, seed)
                self._values = {(seed, each): module.get_parameter(each).detach() for each in self._paths}
            values.copy_(self._values.pop((seed, path)))

        return fill


def _seeded(constructor: Constructor, build: Build[Any], seed: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return constructor(build)
