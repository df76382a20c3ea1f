"""A model and its optimizer under one layout. Above this file, nothing depends on what that layout is."""

import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_lite.checkpoint import NamedShard
from megatron_lite.config import NeoXArgs
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.model import LanguageModel
from megatron_lite.model.stack import TIED_WEIGHT
from megatron_lite.monitoring.timers import Timers
from megatron_lite.parallel.mesh import Group, Mesh
from megatron_lite.parallel.sharding import Shard
from megatron_lite.training.batches import MicroBatch
from megatron_lite.training.engine.deepspeed_config import engine_config
from megatron_lite.training.engine.deepspeed_patches import import_deepspeed, point_deepspeed_at
from megatron_lite.training.engine.runners import PipelineRunner, SequentialRunner, StageModule
from megatron_lite.training.engine.zero_shards import ZeroShard, find_zero_shard, refresh_working_weights, unsharded
from megatron_lite.training.optim.optimizers import Update, build_optimizer

StateSource = Callable[[str, str, list[Shard]], None]
"""Fills shards of the logical tensor with the given name and kind."""

_NORM_CHUNK = 1 << 16  # a longer fp32 sum of squares would lose digits on a CPU


class Engine:
    def __init__(
        self,
        args: NeoXArgs,
        model: LanguageModel,
        mesh: Mesh,
        sizes: BatchSizes,
        device: torch.device,
        dtype: torch.dtype,
        timers: Timers,
    ) -> None:
        self.model, self.mesh, self.device, self.dtype, self._timers = model, mesh, device, dtype, timers
        self._stage = StageModule(model)
        deepspeed = import_deepspeed(device.type)
        config = engine_config(args, dtype, sizes, device)
        self._shards_weights = config["zero_optimization"]["stage"] == 3
        point_deepspeed_at(device)

        # DeepSpeed casts all that it sees to one format, so parameters that stay in fp32 get an optimizer apart.
        apart = [name for name, spec in model.specs.items() if spec.fp32 and dtype != torch.float32]
        managed = [name for name in model.weights if name not in apart]
        with redirect_stdout(io.StringIO()):
            deepspeed.init_distributed(dist.get_backend())
            self._allocate(deepspeed, config, dtype, apart)
            optimizer = build_optimizer(self._groups(args, managed) or self._idle_group(), args.optimization)
            runner = PipelineRunner if mesh.pp.size > 1 else SequentialRunner
            self._runner = runner(deepspeed, self._stage, mesh, timers, optimizer=optimizer, config=config)
        self._zero = self._runner.engine.optimizer
        groups_apart = self._groups(args, apart)
        self._optimizer, self.state_kinds = optimizer, optimizer.state_kinds
        self._optimizer_apart = build_optimizer(groups_apart, args.optimization) if groups_apart else None

        found = {name: find_zero_shard(model.weights[name], self._zero, optimizer, mesh.dp.rank) for name in managed}
        found |= {name: unsharded(model.weights[name], self._optimizer_apart) for name in apart}
        self.zero_shards: dict[str, ZeroShard] = {name: shard for name, shard in found.items() if shard}
        self._apart = apart

    def forward_backward(self, batch: list[MicroBatch]) -> Tensor:
        """Leave the mean gradient over the global batch. Returns this rank's part of the loss sums."""
        self._runner.engine.train()
        sums = self._run(self._runner.forward_backward, batch)
        self._sum_gradients(self._apart, self.mesh.dp, divisor=self.mesh.dp.size)
        if self.model.tp.sequence_parallel:  # tensor ranks hold the same ZeRO shards of these
            replicated = [name for name, spec in self.model.specs.items() if spec.sharding.axis is None]
            self._sum_gradients(replicated, self.mesh.tp)
        if self.mesh.embedding.size > 1 and not self.model.config.no_weight_tying:
            for gradient in self._gradients([TIED_WEIGHT]).values():
                total = gradient.to(self.device)  # an offloaded one is in host memory, which NCCL cannot reach
                dist.all_reduce(total, group=self.mesh.embedding.handle)
                gradient.copy_(total)
        return sums

    @torch.no_grad()
    def forward(self, batch: list[MicroBatch]) -> Tensor:
        self._runner.engine.eval()
        return self._run(self._runner.forward, batch)

    def squared_gradient_norms(self) -> dict[str, Tensor]:
        """This rank's part of each parameter's. Over all ranks, every element is counted once."""
        squares = {}
        for name, gradient in self._gradients(list(self.zero_shards)).items():
            # Multiplied rather than left out, so that a NaN in a copy is noticed too.
            squares[name] = _sum_of_squares(gradient).to(self.device) * self.owns(name)
        return squares

    def step(self, update: Update | None) -> None:
        """Apply the update, or with None only drop the gradients."""
        with self._timers("optimizer"):
            self._optimizer.update = update
            self._runner.step()
            if self._optimizer_apart is not None:
                self._optimizer_apart.update = update
                self._optimizer_apart.step()
                self._optimizer_apart.zero_grad()
            self._wait_for_weights()

    def owns(self, name: str) -> bool:
        """Whether this rank is the one that counts and saves its shard, of which others may hold copies."""
        return not (
            (self.zero_shards[name].is_replicated and self.mesh.dp.rank > 0)
            or (self.model.specs[name].sharding.axis is None and self.mesh.tp.rank > 0)
            or (name == TIED_WEIGHT and self.model.holds_tied_copy)
        )

    def named_shards(self) -> Iterator[NamedShard]:
        for name, kind, shards in self._local_shards():
            if self.owns(name):
                yield from (NamedShard(name, kind, self.model.specs[name].sharding.shape, shard) for shard in shards)

    def load(self, source: StateSource) -> None:
        """Collective: set all weights and optimizer state."""
        for name, kind, shards in self._local_shards():
            source(name, kind, shards)
        refresh_working_weights(self._zero, self._optimizer)
        self._wait_for_weights()

    def _local_shards(self) -> Iterator[tuple[str, str, list[Shard]]]:
        tp = self.mesh.tp
        for name, shard in self.zero_shards.items():
            sharding = self.model.specs[name].sharding
            for kind, values in shard.tensors.items():
                yield name, kind, list(sharding.shards(values, tp.rank, tp.size, shard.start))

    def _gradients(self, names: list[str]) -> dict[str, Tensor]:
        shards = {name: self.zero_shards[name] for name in names if name in self.zero_shards}
        return {name: shard.gradient() for name, shard in shards.items() if shard.gradient}

    def _sum_gradients(self, names: list[str], group: Group, divisor: int = 1) -> None:
        if group.size > 1 and (gradients := list(self._gradients(names).values())):
            bucket = torch.cat([each.to(self.device, torch.float32) for each in gradients]) / divisor
            dist.all_reduce(bucket, group=group.handle)
            torch._foreach_copy_(gradients, list(bucket.split([len(each) for each in gradients])))

    def _wait_for_weights(self) -> None:
        """ZeRO-3 gathers weights on a stream that does not wait for the one that wrote them.

        DeepSpeed synchronises after a step only by the way, when it gathers persistent parameters. There may be none.
        """
        if self._shards_weights:
            torch.get_device_module(self.device).synchronize(self.device)

    def _run(self, run: Callable[[list[MicroBatch]], None], batch: list[MicroBatch]) -> Tensor:
        self._stage.contexts.extend(micro_batch.context for micro_batch in batch)
        run(batch)
        sums, self._stage.loss_sums = self._stage.loss_sums, []
        if not sums or self.mesh.tp.rank > 0:
            return torch.zeros(3, dtype=torch.float64, device=self.device)
        return torch.stack(sums).double().sum(0)

    def _allocate(self, deepspeed: Any, config: dict[str, Any], dtype: torch.dtype, apart: list[str]) -> None:
        for name in apart:
            self.model.allocate_parameter(self.model.weights[name], self.device, dtype)
            _hide(self.model, name)
        for layer in self.model.layers:
            self.model.allocate(self.device, dtype, layer)
            if self._shards_weights:
                # Divided at once, so that no rank ever holds more than one layer whole.
                deepspeed.zero.Init(
                    layer, data_parallel_group=self.mesh.dp.handle, config_dict_or_path=config, dtype=dtype
                )
        for layer in self.model.blocks.values():
            # Fused kernels take the weights of inner modules without calling them, so ZeRO-3 gathers a layer whole.
            deepspeed.utils.set_z3_leaf_module(layer, True)

    def _groups(self, args: NeoXArgs, names: list[str]) -> list[dict[str, Any]]:
        config = args.optimization
        groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
        for name in names:
            if self.model.weights[name].requires_grad:
                decays = self.model.specs[name].kind not in config.no_weight_decay
                # In a group of its own, a tied weight is divided alike on both of its stages.
                is_tied = name == TIED_WEIGHT and self.mesh.pp.size > 1
                groups.setdefault((decays, is_tied), []).append(self.model.weights[name])
        return [{"params": each, "weight_decay": config.weight_decay * decays} for (decays, _), each in groups.items()]

    def _idle_group(self) -> list[dict[str, Any]]:
        """DeepSpeed needs something to optimize, even on a pipeline stage whose layers are all frozen."""
        self._stage.idle = nn.Parameter(torch.zeros(8 * self.mesh.dp.size, device=self.device, dtype=self.dtype))
        return [{"params": [self._stage.idle], "weight_decay": 0.0}]


def _hide(model: nn.Module, name: str) -> None:
    """Turn a parameter into a plain attribute, which `parameters()` does not list."""
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    vars(owner)[attribute] = owner._parameters.pop(attribute)


def _sum_of_squares(values: Tensor) -> Tensor:
    if values.is_cuda or len(values) <= _NORM_CHUNK:
        return torch.linalg.vector_norm(values, dtype=torch.float32).double().square()
    whole = len(values) - len(values) % _NORM_CHUNK
    rows = torch.linalg.vector_norm(values[:whole].view(-1, _NORM_CHUNK), dim=1, dtype=torch.float32)
    return rows.double().square().sum() + _sum_of_squares(values[whole:])
