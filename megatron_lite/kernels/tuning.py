"""Choose a kernel's block sizes and warp count by timing a few on the card.

Another setting may add numbers up in another order, and timings are noisy. So that a run still repeats bit for bit, a
launch is timed only if no choice is known for it. In order of precedence, one comes from this process or the checkpoint
that it resumed, from another rank of the job, or from the cache on disk.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.kernels.comparison import TOLERANCES
from megatron_lite.utils.files import cache_folder, write_text_atomically
from megatron_lite.utils.notices import notice

Setting = dict[str, int]
"""Keyword arguments of a launch, such as `num_warps`."""
Run = Callable[[Setting], list[Tensor]]
"""Launches a kernel, and returns the tensors that it was given. It must be safe to repeat."""

_chosen: dict[str, Setting] = {}


def choices() -> dict[str, Setting]:
    """Those of this process, by the card and the launch that they are for."""
    return dict(_chosen)


def adopt(earlier: Mapping[str, Setting]) -> None:
    _chosen.update(earlier)


def fastest(key: str, candidates: Sequence[Setting], run: Run) -> Setting:
    """The first candidate must run on every card."""
    import triton

    if _chosen.get(key) not in candidates:  # a choice from another release may be on offer no longer
        name = hashlib.sha256(json.dumps([key, candidates, triton.__version__]).encode()).hexdigest()[:32]
        own = _cached(cache_folder() / "tuning" / f"{name}.json", candidates, run)
        _chosen[key] = candidates[_first_ranks(name, candidates.index(own))]
    return _chosen[key]


def _cached(path: Path, candidates: Sequence[Setting], run: Run) -> Setting:
    with suppress(OSError, ValueError):
        return candidates[candidates.index(json.loads(path.read_bytes()))]
    expected = _sample(run(candidates[0]))
    best = min(candidates, key=lambda candidate: _milliseconds(partial(run, candidate), expected))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text_atomically(path, json.dumps(best))
    except OSError as error:
        notice(f"kernels are timed at every start, since {path.parent}: {error.strerror}. Set MEGATRON_LITE_CACHE")
    return best


def _first_ranks(name: str, own: int) -> int:
    """The choice of whichever rank got here first. Nobody waits, since other stages may never make this launch."""
    if not dist.is_initialized():
        return own
    return int(dist.group.WORLD.get_group_store().compare_set(f"tuning/{name}", "", str(own)))  # type: ignore[union-attr]


def _sample(tensors: list[Tensor]) -> list[Tensor]:
    return [each[-1].to(torch.float32, copy=True) for each in tensors]


def _milliseconds(launch: Callable[[], list[Tensor]], expected: list[Tensor]) -> float:
    """Infinite for a candidate that is too large for the card, or that the compiler gets wrong."""
    from triton.runtime.errors import OutOfResources
    from triton.testing import do_bench

    try:
        found = _sample(launch())
    except OutOfResources:
        return float("inf")
    for actual, wanted in zip(found, expected, strict=True):
        is_finite = wanted.isfinite()
        if not (actual - wanted)[is_finite].norm() <= TOLERANCES[torch.bfloat16] * wanted[is_finite].norm():
            return float("inf")
    return float(do_bench(launch, warmup=5, rep=20, return_mode="median"))
