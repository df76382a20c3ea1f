"""A model and its optimizer under one layout. Above this file, nothing depends on what that layout is."""

import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_lite.checkpoint import NamedShard
from megatron_lite.config import NeoXArgs
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.model import LanguageModel
from megatron_lite.model.stack import TIED_WEIGHT
from megatron_lite.monitoring.timers import Timers
from megatron_lite.parallel.context import ContextParallel
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.parallel.sharding import Shard
from megatron_lite.training.batches import MicroBatch
from megatron_lite.training.engine.allocation import allocate, divided_experts, kept_from_deepspeed
from megatron_lite.training.engine.buffers import PlainBuffers, sum_statistics
from megatron_lite.training.engine.deepspeed_config import engine_config
from megatron_lite.training.engine.deepspeed_patches import import_deepspeed, point_deepspeed_at
from megatron_lite.training.engine.expert_shards import ExpertShards
from megatron_lite.training.engine.gradients import finish_reduction, sum_of_squares
from megatron_lite.training.engine.param_groups import ParamGroup, ShardOptimizer, param_groups
from megatron_lite.training.engine.runners import PipelineRunner, SequentialRunner, StageModule
from megatron_lite.training.engine.weight_average import WeightAverage
from megatron_lite.training.engine.whole_matrices import WholeMatrices
from megatron_lite.training.engine.zero_shards import ZeroShard, find_zero_shard, refresh_working_weights, unsharded
from megatron_lite.training.optim.assignment import Optimizers
from megatron_lite.training.optim.optimizers import Update

StateSource = Callable[[str, str, list[Shard]], None]
"""Fills shards of the logical tensor with the given name and kind."""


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
        self._stage = StageModule(model, ContextParallel(mesh.cp))
        deepspeed = import_deepspeed(device.type)
        config = engine_config(args, dtype, sizes, device)
        self._shards_weights = config["zero_optimization"]["stage"] == 3
        point_deepspeed_at(device)

        self.optimizers = optimizers = Optimizers(args.optimization, dtype)
        self._unmanaged = kept_from_deepspeed(model, dtype)
        experts = divided_experts(model)
        managed = [name for name in model.weights if name not in (*self._unmanaged, *experts)]
        with redirect_stdout(io.StringIO()):
            deepspeed.init_distributed(dist.get_backend())
            allocate(model, deepspeed, config, mesh.dp_cp, device, dtype)
            groups = param_groups(model, managed, optimizers, mesh.pp.size) or self._idle_group()
            self._optimizer = optimizer = ShardOptimizer(groups, optimizers.elementwise)
            runner = PipelineRunner if mesh.pp.size > 1 else SequentialRunner
            self._runner = runner(deepspeed, self._stage, mesh, timers, optimizer=optimizer, config=config)
        self._zero = self._runner.engine.optimizer
        groups = param_groups(model, self._unmanaged, optimizers, mesh.pp.size)
        self._fp32_optimizer = ShardOptimizer(groups, optimizers.elementwise) if groups else None

        found = {name: find_zero_shard(model.weights[name], self._zero, optimizer, mesh.dp_cp.rank) for name in managed}
        found |= {name: unsharded(model.weights[name], self._fp32_optimizer) for name in self._unmanaged}
        trained = [name for name in experts if model.weights[name].requires_grad]
        self._experts = ExpertShards(args, model, trained, mesh, optimizers) if trained else None
        found |= {name: unsharded(model.weights[name], None) for name in experts if name not in trained}
        found |= self._experts.zero_shards if self._experts else {}
        self.zero_shards: dict[str, ZeroShard] = {name: shard for name, shard in found.items() if shard}
        self._matrices: WholeMatrices | None = None
        if optimizers.matrix is not None:
            state_device = torch.device("cpu") if args.layout.zero_optimization.offloads else device
            self._matrices = WholeMatrices(model, mesh, self.zero_shards, optimizers, device, state_device)
        self.average = WeightAverage(model, self.zero_shards, self._refresh) if args.optimization.keeps_ema else None
        self._plain_buffers = PlainBuffers(model)
        self._statistics: dict[str, Tensor] = {}

    def forward_backward(self, batch: list[MicroBatch]) -> None:
        """Leave the mean gradient over the global batch."""
        self._runner.engine.train()
        self._run(self._runner.forward_backward, batch)
        if self._experts is not None:
            self._experts.finish_reduction()
        finish_reduction(self.model, self.mesh, self.zero_shards, self._unmanaged, self.device)
        self._statistics = sum_statistics(self.model, self.mesh, [each.context.statistics for each in batch])

    @torch.no_grad()
    def forward(self, batch: list[MicroBatch]) -> None:
        self._runner.engine.eval()
        self._run(self._runner.forward, batch)

    def squared_gradient_norms(self) -> dict[str, Tensor]:
        """This rank's part of each parameter's. Over all ranks, every element is counted once."""
        # A copy is multiplied by 0 rather than left out, so that a NaN in it is noticed too.
        return {
            name: sum_of_squares(shard.gradient()).to(self.device) * self.owns(name)
            for name, shard in self.zero_shards.items()
            if shard.gradient
        }

    def step(self, update: Update | None) -> None:
        """Apply the update, or with None only drop the gradients."""
        with self._timers("optimizer"):
            if update is not None and self._matrices is not None:
                self._matrices.step(update)  # first, since DeepSpeed's step copies the masters into the model
            self._optimizer.update = update
            self._runner.step()
            if self._fp32_optimizer is not None:
                self._fp32_optimizer.update = update
                self._fp32_optimizer.step()
                self._fp32_optimizer.zero_grad()
            if self._experts is not None:
                self._experts.step(update)
            if update is not None:
                self.model.update_buffers(self._statistics)
            self._wait_for_weights()

    def owns(self, name: str) -> bool:
        """Whether this rank is the one that counts and saves its shard, of which others may hold copies."""
        is_tied_copy = name == TIED_WEIGHT and self.model.holds_tied_copy
        return not is_tied_copy and self.zero_shards[name].is_first_copy(self.model.specs[name], self.mesh)

    def named_shards(self) -> Iterator[NamedShard]:
        """What this rank saves. Over all ranks, they cover each weight and each optimizer state once."""
        for name, kind, shards in self._local_shards():
            if self.owns(name):
                yield from (NamedShard(name, kind, self.model.specs[name].shape, shard) for shard in shards)
        yield from (state for _, state in self.matrix_states())
        if not any(group.rank for axis, group in self.mesh.axes.items() if axis != "pp"):
            yield from self._plain_buffers.changed()

    def matrix_states(self) -> Iterator[tuple[str, NamedShard]]:
        """This rank's part of the state of an optimizer that works on whole matrices, by parameter."""
        return self._matrices.states(with_copies=False) if self._matrices else iter(())

    def load(self, source: StateSource) -> None:
        """Collective: set all weights, buffers and optimizer state."""
        for name, kind, shards in self._local_shards():
            source(name, kind, shards)
        states = [state for _, state in self._matrices.states()] if self._matrices else []
        for whole in (*states, *self._plain_buffers.reset()):
            source(whole.name, whole.kind, [whole.shard])
        self._refresh()

    def _refresh(self) -> None:
        """Collective: bring the model's weights up to date with the masters."""
        refresh_working_weights(self._zero, self._optimizer)
        if self._experts is not None:
            self._experts.refresh_working_weights()
        self._wait_for_weights()

    def _local_shards(self) -> Iterator[tuple[str, str, list[Shard]]]:
        for name, shard in self.zero_shards.items():
            for kind, values in shard.tensors.items():
                yield name, kind, self.model.specs[name].shards(values, self.mesh.axes, shard.start)

    def _wait_for_weights(self) -> None:
        """ZeRO-3 gathers weights on a stream that does not wait for the one that wrote them.

        DeepSpeed synchronises after a step only by the way, when it gathers persistent parameters. There may be none.
        """
        if self._shards_weights:
            torch.get_device_module(self.device).synchronize(self.device)

    def _run(self, run: Callable[[list[MicroBatch]], None], batch: list[MicroBatch]) -> None:
        self._stage.contexts.extend(micro_batch.context for micro_batch in batch)
        run(batch)

    def _idle_group(self) -> list[ParamGroup]:
        """DeepSpeed needs something to optimize, even on a pipeline stage whose layers are all frozen."""
        self._stage.idle = nn.Parameter(torch.zeros(8 * self.mesh.dp_cp.size, device=self.device, dtype=self.dtype))
        return [{"params": [self._stage.idle]}]
