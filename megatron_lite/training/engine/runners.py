"""Two ways to take micro-batches through the model: one after the other, or through a pipeline."""

from collections import deque
from itertools import repeat
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from megatron_lite.model import Context, LanguageModel
from megatron_lite.monitoring.timers import Timers
from megatron_lite.parallel.context import ContextParallel
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.training.batches import MicroBatch


class StageModule(nn.Module):
    """What DeepSpeed wraps: this rank's layers, on this rank's tokens of each row.

    Every stage reads the batch for itself and takes micro-batches in order, so only the residual stream is sent.
    """

    def __init__(self, model: LanguageModel, cp: ContextParallel) -> None:
        super().__init__()
        self.model, self._cp = model, cp
        self.contexts: deque[Context] = deque()

    def forward(self, x: Tensor) -> Tensor:
        context = self.contexts.popleft().sharded(self._cp)
        x = self.model.transform(x if self.model.embedding is None else self._cp.own_tokens(x), context)
        return x if self.model.head is None else self.model.head(x, context)


class SequentialRunner:
    def __init__(self, deepspeed: Any, stage: StageModule, mesh: Mesh, timers: Timers, **engine_arguments: Any) -> None:
        self.engine = deepspeed.initialize(model=stage, mpu=MeshView(mesh), **engine_arguments)[0]
        self.engine.enable_backward_allreduce = mesh.dp_cp.size > 1 or self.engine.zero_optimization()
        self._timers = timers

    def forward_backward(self, batch: list[MicroBatch]) -> None:
        _set_accumulation(self.engine, len(batch))
        for index, micro_batch in enumerate(batch):
            if index:
                self.engine.step()  # before the last micro-batch, this only counts
            with self._timers("forward"):
                loss = self.engine(micro_batch.data.tokens)
            with self._timers("backward"):
                self.engine.backward(loss)

    def forward(self, batch: list[MicroBatch]) -> None:
        for micro_batch in batch:
            self.engine(micro_batch.data.tokens)

    def step(self) -> None:
        self.engine.step()


class PipelineRunner:
    def __init__(self, deepspeed: Any, stage: StageModule, mesh: Mesh, timers: Timers, **engine_arguments: Any) -> None:
        from deepspeed.runtime.pipe.schedule import OptimizerStep
        from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

        # The layers are divided already, so DeepSpeed is shown one for each stage, and builds only its own.
        layers = [stage if index == mesh.pp.rank else nn.Identity() for index in range(mesh.pp.size)]
        topology = PipeModelDataParallelTopology(mesh.pp.size, mesh.tp.size, mesh.dp_cp.size)
        module = deepspeed.PipelineModule(layers, topology=topology, partition_method="uniform")
        self.engine = deepspeed.initialize(model=module, **engine_arguments)[0]
        self._timers = timers
        self._shapes: set[tuple[int, int]] = set()

        def without_optimizer_step() -> Any:
            """The trainer looks at the gradients before it decides on the step."""
            schedule = train_schedule()
            steps = [[each for each in step if not isinstance(each, OptimizerStep)] for step in schedule]
            schedule.steps = lambda: iter(steps)
            return schedule

        train_schedule, self.engine._train_schedule = self.engine._train_schedule, without_optimizer_step

    def forward_backward(self, batch: list[MicroBatch]) -> None:
        _set_accumulation(self.engine, len(batch))
        with self._timers("pipeline"):
            self.engine.train_batch(self._inputs(batch))

    def forward(self, batch: list[MicroBatch]) -> None:
        self.engine.eval_batch(self._inputs(batch), bcast_loss=False, num_micro_batches=len(batch))

    def step(self) -> None:
        self.engine._exec_optimizer_step()

    def _inputs(self, batch: list[MicroBatch]) -> Any:
        shapes = {micro_batch.context.shape for micro_batch in batch}
        if shapes != self._shapes:  # stages tell each other a shape only once, unless it is dynamic
            self._shapes, self.engine.dynamic_shape = shapes, len(shapes) > 1
            self.engine.reset_activation_shape()
        return zip((micro_batch.data.tokens for micro_batch in batch), repeat(None))


def _set_accumulation(engine: Any, micro_batches: int) -> None:
    """Between steps. DeepSpeed finds a step's last micro-batch by counting them all from 0."""
    if micro_batches != engine.gradient_accumulation_steps():
        engine.set_train_batch_size(micro_batches * engine.train_micro_batch_size_per_gpu() * engine.dp_world_size)
        engine.micro_steps = 0


class MeshView:
    """A `Mesh` in the form in which DeepSpeed asks for it. To it, context-parallel ranks are data parallel."""

    def __init__(self, mesh: Mesh) -> None:
        self._dp, self._tp = mesh.dp_cp, mesh.tp

    def get_data_parallel_group(self) -> dist.ProcessGroup | None:
        return self._dp.handle

    def get_data_parallel_rank(self) -> int:
        return self._dp.rank

    def get_data_parallel_world_size(self) -> int:
        return self._dp.size

    def get_model_parallel_group(self) -> dist.ProcessGroup | None:
        return self._tp.handle

    def get_model_parallel_rank(self) -> int:
        return self._tp.rank

    def get_model_parallel_world_size(self) -> int:
        return self._tp.size
