"""Take a global batch through the model under an objective, and collect this rank's part of its metrics."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.config.schedule import BatchSizes
from megatron_lite.model.auxiliary import CHOICES, LOAD, Auxiliary
from megatron_lite.model.output import ModelOutput
from megatron_lite.training.batches import MicroBatch
from megatron_lite.training.engine.engine import Engine
from megatron_lite.training.objectives import Batch, Objective
from megatron_lite.training.totals import MetricKind, Sums


class Pass:
    """Collective. Running `micro_batches` again overwrites what they have recorded, so a probe may."""

    def __init__(self, engine: Engine, objective: Objective, micro_batches: list[MicroBatch]) -> None:
        self._engine, self._objective = engine, objective
        self._recorded: list[dict[str, Tensor]] = [{} for _ in micro_batches]
        self.row_losses: dict[int, Tensor] = {}
        """`ModelOutput.row_losses`, by each micro-batch's first sample."""
        totals = self._prepass(micro_batches) if objective.has_prepass else {}
        self.micro_batches = [
            MicroBatch(data, replace(context, loss=partial(self._loss, replace(data, totals=totals), recorded)))
            for (data, context), recorded in zip(micro_batches, self._recorded, strict=True)
        ]

    def weigh_for_training(self, sizes: BatchSizes, loss_scale: float, own_divisor: float) -> None:
        """The gradient will be that of the objective, times `loss_scale` x the global divisor / `sizes.tokens`.

        Dividing by the tokens of a micro-batch keeps it in range, and DeepSpeed averages over micro-batches and ranks.
        """
        divisor = torch.full((), own_divisor, dtype=torch.float32, device=self._engine.device)
        if self._engine.mesh.dp.size > 1:
            dist.all_reduce(divisor, group=self._engine.mesh.dp.handle)
        # An auxiliary loss is a mean already, and its gradient starts inside a layer, unscaled by DeepSpeed.
        gradient = divisor.where(divisor > 0, 1.0) * (loss_scale / sizes.tokens / sizes.accumulation)
        weight = loss_scale / (sizes.micro * sizes.seq_length)
        self.micro_batches = [
            MicroBatch(data, replace(context, loss_weight=weight, auxiliary=Auxiliary(gradient)))
            for data, context in self.micro_batches
        ]

    def add_to(self, sums: Sums) -> None:
        mesh = self._engine.mesh
        for recorded in self._recorded if mesh.counts_rows else ():
            for name, total in recorded.items():
                sums.add(MetricKind.RATIO if total.ndim else MetricKind.OBJECTIVE, name, total)
        for _, context in self.micro_batches:
            for (depth, name, is_loss), mean in context.auxiliary.values.items() if context.auxiliary else ():
                if name == LOAD:  # tensor-parallel ranks may count the same tokens, which changes no ratio
                    sums.add(MetricKind.LOAD, str(depth), mean)
                elif is_loss:
                    sums.add(
                        MetricKind.LAYER_LOSS, name, mean / (len(self.micro_batches) * mesh.dp_cp.size * mesh.tp.size)
                    )
                elif name != CHOICES:
                    sums.add(MetricKind.LAYER_METRIC, name, mean)

    def _loss(self, batch: Batch, recorded: dict[str, Tensor], output: ModelOutput) -> Tensor:
        loss = self._objective.loss(output, batch)
        if loss.ndim:
            raise ValueError(f"the objective's loss has the shape {tuple(loss.shape)}. Return its sum")
        if self._objective.main_metric == "loss":
            output.add_metric("loss", loss)
        if self._objective.main_metric not in output.metrics:
            raise ValueError(f"the objective has not added its main_metric, '{self._objective.main_metric}'")
        recorded.update(output.metrics)
        if output.row_losses is not None:
            self.row_losses[batch.first_sample] = output.row_losses
        return loss

    def _prepass(self, micro_batches: list[MicroBatch]) -> Mapping[str, Tensor]:
        """Only the last pipeline stage gets them, and only it needs them."""
        totals: dict[str, Tensor] = {}

        def add(batch: Batch, output: ModelOutput) -> Tensor:
            for name, values in self._objective.prepass(output, batch).items():
                totals[name] = totals.get(name, 0) + values.float()
            return batch.tokens.new_zeros(())

        batches = [
            each if each.data.for_prepass is None else each.with_rows(each.data.for_prepass) for each in micro_batches
        ]
        self._engine.forward([MicroBatch(data, replace(each, loss=partial(add, data))) for data, each in batches])
        for name in sorted(totals) if self._engine.mesh.dp.size > 1 else ():
            dist.all_reduce(totals[name], group=self._engine.mesh.dp.handle)
        return totals
