"""State of the model that no optimizer updates."""

from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.checkpoint import WEIGHT, NamedShard
from megatron_lite.model import LanguageModel
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.parallel.sharding import Shard
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notice


def sum_statistics(
    model: LanguageModel, mesh: Mesh, by_micro_batch: Sequence[Mapping[str, Tensor]]
) -> dict[str, Tensor]:
    """Collective: for each buffer that has an update, its layer's statistics over the global batch, in float64."""
    names = [name for name, spec in model.specs.items() if spec.update is not None]
    for name in names:
        if not all(name in each for each in by_micro_batch):
            raise ConfigError(f"{name} has an update, so its layer must call context.add_statistics in every pass")
    totals = {name: torch.stack([each[name] for each in by_micro_batch]).sum(0) for name in names}
    # Without sequence parallelism, each tensor-parallel rank has seen every token.
    by_token = [name for name in names if model.tp.sequence_parallel and model.specs[name].is_replicated_over("tp")]
    for group, summed in ((mesh.dp_cp, names), (mesh.tp, by_token)):
        if group.size > 1 and summed:
            bucket = torch.cat([totals[name].flatten() for name in summed])
            dist.all_reduce(bucket, group=group.handle)
            parts = bucket.split([totals[name].numel() for name in summed])
            totals |= {name: part.view_as(totals[name]) for name, part in zip(summed, parts, strict=True)}
    return totals


class PlainBuffers:
    """Those that a user's layer makes with `register_buffer`. Nothing says how ranks should combine them.

    So one that still has its constructor's values is not saved, and may differ by rank. One that has changed is saved
    from the first rank of its pipeline stage.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._initial = {name: buffer.to("cpu", copy=True) for name, buffer in model.plain_buffers().items()}

    def changed(self) -> Iterator[NamedShard]:
        for name, buffer in self._model.plain_buffers().items():
            if not self._keeps_its_shape(name, buffer):
                notice(f"the buffer {name} is not saved, since its constructor does not give it its present shape")
            elif not torch.equal(buffer.cpu(), self._initial[name]):
                yield _whole(name, buffer)

    @torch.no_grad()
    def reset(self) -> Iterator[NamedShard]:
        """Give each its first values again, and hand it out to be loaded."""
        for name, buffer in self._model.plain_buffers().items():
            if self._keeps_its_shape(name, buffer):
                yield _whole(name, buffer.copy_(self._initial[name]))

    def _keeps_its_shape(self, name: str, buffer: Tensor) -> bool:
        return name in self._initial and buffer.shape == self._initial[name].shape


def _whole(name: str, buffer: Tensor) -> NamedShard:
    data = torch.atleast_1d(buffer.detach())
    return NamedShard(name, WEIGHT, tuple(data.shape), Shard((0,) * data.dim(), data))
