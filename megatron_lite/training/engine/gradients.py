"""The reductions of gradients that DeepSpeed does not make, and their norms."""

from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.model import LanguageModel
from megatron_lite.model.stack import TIED_WEIGHT
from megatron_lite.parallel.mesh import Group, Mesh
from megatron_lite.training.engine.zero_shards import ZeroShard

_NORM_CHUNK = 1 << 16  # a longer fp32 sum of squares would lose digits on a CPU


def finish_reduction(
    model: LanguageModel, mesh: Mesh, shards: Mapping[str, ZeroShard], unreduced: list[str], device: torch.device
) -> None:
    """Collective. DeepSpeed has averaged over `dp_cp` all gradients but the `unreduced`."""

    def gradients(names: Iterable[str]) -> list[Tensor]:
        return [get() for name in names if name in shards and (get := shards[name].gradient)]

    if mesh.dp_cp.size > 1:
        _all_reduce(gradients(unreduced), mesh.dp_cp, device, divisor=mesh.dp_cp.size)
    if model.tp.sequence_parallel:  # tensor-parallel ranks hold the same ZeRO shards of these
        replicated = (name for name, spec in model.specs.items() if spec.is_replicated_over("tp"))
        _all_reduce(gradients(replicated), mesh.tp, device)
    if mesh.embedding.size > 1 and not model.config.no_weight_tying:
        for gradient in gradients([TIED_WEIGHT]):
            total = gradient.to(device)  # an offloaded one is in host memory, which NCCL cannot reach
            dist.all_reduce(total, group=mesh.embedding.handle)
            gradient.copy_(total)


def _all_reduce(gradients: list[Tensor], group: Group, device: torch.device, divisor: int = 1) -> None:
    if gradients:
        bucket = torch.cat([each.to(device, torch.float32) for each in gradients]) / divisor
        dist.all_reduce(bucket, group=group.handle)
        torch._foreach_copy_(gradients, list(bucket.split([len(each) for each in gradients])))


def sum_of_squares(values: Tensor) -> Tensor:
    if values.is_cuda or len(values) <= _NORM_CHUNK:
        return torch.linalg.vector_norm(values, dtype=torch.float32).double().square()
    whole = len(values) - len(values) % _NORM_CHUNK
    rows = torch.linalg.vector_norm(values[:whole].view(-1, _NORM_CHUNK), dim=1, dtype=torch.float32)
    return rows.double().square().sum() + sum_of_squares(values[whole:])
