"""ZeRO for the experts under expert parallelism.

DeepSpeed would average them over all data-parallel ranks, most of which hold other experts. So it never sees them, and
their master weights and optimizer state are sharded here, over the ranks that do hold the same ones: `edp` x `cp`.
"""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.checkpoint import WEIGHT
from megatron_lite.config import NeoXArgs
from megatron_lite.model import LanguageModel
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.parallel.tensor import reduce_scatter
from megatron_lite.training.engine.param_groups import ShardOptimizer, param_groups
from megatron_lite.training.engine.zero_shards import ZeroShard
from megatron_lite.training.optim.assignment import Optimizers
from megatron_lite.training.optim.optimizers import Update


class ExpertShards:
    """Of the trained parameters in `names`. Every method is collective."""

    def __init__(
        self, args: NeoXArgs, model: LanguageModel, names: list[str], mesh: Mesh, optimizers: Optimizers
    ) -> None:
        precision, zero = args.precision, args.layout.zero_optimization
        self._edp, self._dp_size, self._reduces_in_fp32 = mesh.edp_cp, mesh.dp_cp.size, precision.fp32_allreduce
        self._flat: dict[nn.Parameter, Tensor] = {}
        """Each weight's storage, padded so that it divides among the ranks."""
        self._masters: dict[nn.Parameter, Tensor] = {}
        for weight in (model.weights[name] for name in names):
            flat = self._flat[weight] = self._padded(weight.detach())
            weight.data = flat[: weight.numel()].view_as(weight)
            dtype = weight.dtype if precision.pure_bf16 and weight.dtype == torch.bfloat16 else torch.float32
            own = flat.chunk(self._edp.size)[self._edp.rank]
            self._masters[weight] = own.to("cpu" if zero.offloads else own.device, dtype)  # in fp32, a view
            if zero.stage == 2 or (weight.dtype != dtype and precision.data_types.grad_accum_dtype == "fp32"):
                weight.register_post_accumulate_grad_hook(self._reduce)  # at once, so no whole gradient is kept

        groups = param_groups(model, names, optimizers, mesh.pp.size)
        groups = [group | {"params": [self._masters[each] for each in group["params"]]} for group in groups]
        self._optimizer = ShardOptimizer(groups, optimizers.elementwise)
        self.zero_shards = {name: shard for name in names if (shard := self._zero_shard(model.weights[name]))}

    def finish_reduction(self) -> None:
        for weight in self._masters:
            if weight.grad is not None:
                self._reduce(weight)

    def step(self, update: Update | None) -> None:
        self._optimizer.update = update
        self._optimizer.step()
        self._optimizer.zero_grad()
        if update is not None:
            self.refresh_working_weights()

    def refresh_working_weights(self) -> None:
        for weight, master in self._masters.items():
            flat = self._flat[weight]
            if self._edp.size == 1:
                flat.copy_(master)
            else:
                dist.all_gather_into_tensor(flat, master.to(flat, copy=True), group=self._edp.handle)

    def _reduce(self, weight: nn.Parameter) -> None:
        """The all-to-alls have summed the gradient over `ep`. The mean is still one over all data-parallel ranks."""
        assert weight.grad is not None
        master, gradient, weight.grad = self._masters[weight], self._padded(weight.grad), None
        if self._edp.size > 1:
            gradient = gradient.float() if self._reduces_in_fp32 else gradient
            gradient = reduce_scatter(gradient.div_(self._dp_size), self._edp).to(master)
        else:
            gradient = gradient.to(master).div_(self._dp_size)
        master.grad = gradient if master.grad is None else master.grad.add_(gradient)

    def _padded(self, values: Tensor) -> Tensor:
        padding = -values.numel() % self._edp.size
        return F.pad(values.flatten(), (0, padding)) if padding else values.flatten()

    def _zero_shard(self, weight: nn.Parameter) -> ZeroShard | None:
        master = self._masters[weight]
        start = self._edp.rank * len(master)
        if (length := min(len(master), weight.numel() - start)) <= 0:
            return None
        tensors = {WEIGHT: master, **self._optimizer.state_beside(master, master)}
        views = {kind: tensor[:length] for kind, tensor in tensors.items()}
        return ZeroShard(start, views, partial(_gradient, master, length), is_replicated=False)


def _gradient(master: Tensor, length: int) -> Tensor:
    assert master.grad is not None
    return master.grad[:length]
