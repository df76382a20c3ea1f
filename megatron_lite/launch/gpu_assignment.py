"""A GPU for each rank, out of those that it can see."""

from typing import NamedTuple

from megatron_lite.utils.errors import ConfigError


class View(NamedTuple):
    """What one rank sees."""

    host: str
    local_rank: int
    uuids: list[str]


def assign_gpus(views: list[View]) -> list[int]:
    """Each rank's device index: that of its local rank where it can be, and else a bipartite matching.

    Bindings can overlap, as with --gpu-bind=closest or mask_gpu. The first free GPU may be another rank's only one.
    """
    taken_by: dict[tuple[str, str], int] = {}
    chosen = [0] * len(views)

    def take(rank: int, tried: set[tuple[str, str]]) -> bool:
        host, local_rank, uuids = views[rank]
        indices = [(local_rank + offset) % len(uuids) for offset in range(len(uuids))]
        for index in sorted(indices, key=lambda index: (host, uuids[index]) in taken_by):
            if (gpu := (host, uuids[index])) not in tried:
                tried.add(gpu)
                if gpu not in taken_by or take(taken_by[gpu], tried):
                    taken_by[gpu], chosen[rank] = rank, index
                    return True
        return False

    for rank, (host, _, uuids) in enumerate(views):
        if not uuids:
            raise ConfigError(
                f"rank {rank} on {host} sees no GPU, though other ranks do. Ask for a GPU for each task, and check "
                "that node's driver, or set device: cpu"
            )
        if not take(rank, set()):
            raise ConfigError(
                f"{sum(view.host == host for view in views)} ranks run on {host}, and other ranks need the "
                f"{len(uuids)} GPU{'s' * (len(uuids) > 1)} that rank {rank} can see. "
                "Start at most one rank for each GPU, or set device: cpu"
            )
    return chosen
