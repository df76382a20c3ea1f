"""What each operator of a traced layer asks of a GPU: FLOPs of some kind, and bytes to read and write."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, Literal, NamedTuple

from torch import Tensor

Unit = Literal["matmul", "float8", "fused", "vector"]
"""Where FLOPs run: in a matmul, in a float8 one, on tensor cores inside a fused kernel, or on the ordinary cores."""


class Access(NamedTuple):
    storage: int | None
    bytes: int


class OperatorCall(NamedTuple):
    """One operator as it was traced."""

    unit: Unit
    flops: float
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    is_fusible: bool


class Launch(NamedTuple):
    """One GPU kernel. The FLOPs and `sample_bytes` grow with the micro-batch, and `fixed_bytes` (weights) do not."""

    unit: Unit
    flops: float
    sample_bytes: float
    fixed_bytes: float


_LEFT_OPERAND = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
_NOT_FUSIBLE = ("convolution", "attention")


def _attention(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> float:
    length, window = q.shape[1], others[-1]
    reach = length if window is None else min(length, window + 1)
    return 2 * q.shape[:3].numel() * (q.shape[3] + v.shape[3]) * (reach - reach * (reach - 1) / (2 * length))


def _selective_scan(u: Tensor, delta: Tensor, A: Tensor, *_: Any) -> float:
    return 7 * u.numel() * A.shape[1]


def _ssd(x: Tensor, *others: Any) -> float:
    C, chunk_size = others[3], others[-1]
    return chunk_size * (x.numel() + C.numel()) + 4 * x.numel() * C.shape[3]


def _delta_rule(k: Tensor, v: Tensor) -> float:
    return 128 * (k.numel() + v.numel()) + 6 * v.numel() * k.shape[3]


def _grouped_matmul(x: Tensor, weight: Tensor, ends: Tensor, sources: Tensor, *_: Any) -> float:
    return 2 * len(sources) * weight.shape[1:].numel()


_KERNELS: dict[str, tuple[Unit, Callable[..., float], float]] = {
    "tiled_attention": ("fused", _attention, 1),
    "tiled_attention_backward": ("fused", _attention, 2.5),  # it computes the scores again
    "grouped_matmul": ("matmul", _grouped_matmul, 1),
    "grouped_matmul_backward": ("matmul", lambda _, *saved: _grouped_matmul(*saved) * (1 + saved[-2]), 1),
    "scan_forward": ("vector", _selective_scan, 1),
    "scan_backward": ("vector", _selective_scan, 3),  # and this one the states
    "triton_ssd": ("fused", _ssd, 1),
    "triton_ssd_backward": ("fused", _ssd, 2.5),
    "triton_delta_rule": ("fused", lambda q, k, v, *_: _delta_rule(k, v), 1),
    "triton_delta_rule_backward": ("fused", lambda q, k, *others: _delta_rule(k, others[-1]), 2.5),
    "delta_rule_forward": ("vector", lambda q, k, v, *_: _delta_rule(k, v), 1),
    "delta_rule_backward": ("vector", lambda q, k, v, *_: _delta_rule(k, v), 2.5),
    "numba_delta_rule": ("fused", lambda q, k, v, *_: 7 * v.numel() * k.shape[3], 1),
    "numba_delta_rule_backward": ("fused", lambda q, k, *others: 7 * others[-1].numel() * k.shape[3], 3),
    "tiled_ssd": ("fused", lambda *inputs: _ssd(*inputs, 64), 1),
    "tiled_ssd_backward": ("fused", lambda *inputs: _ssd(*inputs, 64), 2.5),
    "ssd_forward": ("vector", _ssd, 1),
    "ssd_backward": ("vector", _ssd, 3),
}
"""Our custom operators that are not bound by memory: their forward FLOPs, and how many times over they do them."""


def describe_call(
    name: str, args: tuple[Any, ...], result: Any, reads: Iterable[Access], writes: Iterable[Access]
) -> OperatorCall:
    """`name` is such as `aten::mm`."""
    library, _, operator = name.partition(".")[0].partition("::")
    unit: Unit = "vector"
    flops = 0.0
    if library == "aten" and operator in _LEFT_OPERAND:
        left = args[_LEFT_OPERAND[operator]]
        unit, flops = "float8" if left.dtype.itemsize == 1 else "matmul", 2 * result.numel() * left.shape[-1]
    elif library == "megatron_lite" and operator in _KERNELS:
        unit, formula, times = _KERNELS[operator]
        flops = times * formula(*args)
    is_fusible = library == "aten" and not flops and not any(word in operator for word in _NOT_FUSIBLE)
    return OperatorCall(unit, flops, tuple(reads), tuple(writes), is_fusible)


def fused(calls: list[OperatorCall]) -> Iterator[OperatorCall]:
    """As a compiler would: a run of element-wise operators becomes one kernel, with no temporaries in memory."""
    last_read = {access.storage: index for index, call in enumerate(calls) for access in call.reads}
    for is_fusible, numbered in groupby(enumerate(calls), key=lambda pair: pair[1].is_fusible):
        indices, group = zip(*numbered, strict=True)
        if not is_fusible:
            yield from group
            continue
        written = {access.storage: access for call in group for access in call.writes}
        reads = {access for call in group for access in call.reads if access.storage not in written}
        # What nothing reads is a result of the whole pass.
        writes = [access for access in written.values() if last_read.get(access.storage, len(calls)) > indices[-1]]
        yield OperatorCall("vector", 0, tuple(reads), tuple(writes), True)


def launch_of(call: OperatorCall, per_sample: set[int | None]) -> Launch:
    """`per_sample` has the storages whose size grows with the micro-batch."""
    accesses = call.reads + call.writes
    growing = sum(access.bytes for access in accesses if access.storage in per_sample)
    return Launch(call.unit, call.flops, growing, sum(access.bytes for access in accesses) - growing)
