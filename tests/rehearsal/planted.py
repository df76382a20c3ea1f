"""Faults of each kind that the rehearsal is there to find, and broken installs that only a GPU run meets."""

import io
from contextlib import redirect_stdout
from dataclasses import replace
from unittest import mock

import torch
import triton
import triton.language as tl

from megatron_lite.cli import main
from megatron_lite.kernels import OPERATIONS, KernelSelector, selector, toolchain
from megatron_lite.kernels.backend import Backend
from megatron_lite.model.norms import Norm
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import forget_notices, notices_so_far
from tests.rehearsal import runs
from tests.rehearsal.fake_gpu import DEVICE


@triton.jit
def _counts(x):
    tl.atomic_add(x, 1.0)


@triton.jit
def _reverses(x, SIZE: tl.constexpr):
    items = tl.arange(0, SIZE)
    tl.store(x + SIZE - 1 - items, tl.load(x + items))


@triton.jit
def _multiplies(x, steps):
    square = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)
    total = tl.zeros([128, 128], tl.float32)
    for step in range(steps):
        total = tl.dot(tl.load(x + step * 32768 + square), tl.load(x + step * 32768 + 16384 + square), total)
    tl.store(x + square, total)


@triton.jit
def _shares_a_tile(x, steps):
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    total, squares = tl.zeros([64, 64], tl.float32), tl.zeros([64, 64], tl.float32)
    for step in range(steps):
        tile = tl.load(x + step * 8192 + square)
        total = tl.dot(tl.load(x + step * 8192 + 4096 + square), tl.trans(tile), total)
        squares += tile.to(tl.float32) * tile
    tl.store(x + square, total + tl.sum(squares))


def problems_of_bad_kernels():
    with runs.rehearsal([80]) as (_, binaries):
        x = torch.empty(1 << 20, device=DEVICE)
        _counts[(1,)](x)
        _reverses[(1,)](x, 2048, num_warps=1, maxnreg=24)
        _multiplies[(1,)](x.half(), 8, num_warps=8, num_stages=4)
    with runs.rehearsal([90]) as (_, on_hopper):
        _shares_a_tile[(1,)](torch.empty(1 << 20, device=DEVICE, dtype=torch.float16), 8, num_stages=2)
    return [problem for binary in (binaries | on_hopper).values() for problem in binary.problems]


def specializations(offsets):
    with runs.rehearsal([90]) as (_, binaries):
        for offset in offsets:
            _reverses[(1,)](torch.empty(256, device=DEVICE)[offset:], 128)
    return len(binaries)


@torch.library.custom_op("megatron_lite::planted_copy_to_host", mutates_args=())
def _copy_to_host(x: torch.Tensor) -> torch.Tensor:
    return x + x.cpu().sum()


@torch.library.custom_op("megatron_lite::planted_transposed", mutates_args=())
def _transposed(x: torch.Tensor) -> torch.Tensor:
    return x.T.contiguous().T


for operation in (_copy_to_host, _transposed):
    operation.register_fake(torch.empty_like)

MISTAKES = {
    "item": lambda x: x.sum().item(),
    "mask": lambda x: x[x > 0],
    "list of rows": lambda x: x[[0, 2]],
    "constant": lambda x: torch.tensor([1.0, 2.0], device=x.device),
    "synchronize": lambda x: torch.cuda.synchronize(),
    "inside an operation": _copy_to_host,
    "undeclared strides": _transposed,
}


def rehearse_with(mistake):
    forward = Norm.forward
    with mock.patch.object(Norm, "forward", lambda norm, x: (MISTAKES[mistake](x.detach()), forward(norm, x))[1]):
        runs.rehearse("pythia-70m", variants=[{}], capabilities=())


def _outcome(operation, **settings):
    forget_notices()
    try:
        kernels = KernelSelector(DEVICE, torch.bfloat16, **settings)
        kernels.select(operation)
    except ConfigError as error:
        return f"error: {error}"
    return " ".join([kernels.choices[-1].backend, *notices_so_far()])


def without_a_compiler():
    """What becomes of Mamba-2's scan, unforced, forced and in the API, and `doctor`'s exit code and report."""
    problem = lambda: "Triton needs a C compiler"  # noqa: E731
    with (
        runs.rehearsal(()),
        mock.patch.object(selector, "triton_problem", problem),
        mock.patch.object(toolchain, "triton_problem", problem),
    ):
        outcomes = [_outcome("ssd"), _outcome("ssd", forced={"ssd": "chunked"}), _outcome("ssd", must_be_fast=False)]
        with (
            mock.patch.object(torch.cuda, "is_available", lambda: True),
            mock.patch("torch._subclasses.fake_tensor.init_gpu_context"),
            mock.patch.dict(selector._SELF_TEST_SIZES, length=2),  # the reference scans take a step for each token
            redirect_stdout(io.StringIO()) as report,
        ):
            return *outcomes, main(["doctor", "--precision", "bfloat16"]), report.getvalue()


def with_a_backend_that_raises(loses_the_gpu):
    def load():
        if loses_the_gpu:
            torch.cuda.synchronize = mock.Mock(side_effect=RuntimeError("CUDA error"))
        raise RuntimeError("an illegal memory access" if loses_the_gpu else "no kernel image")

    swiglu = OPERATIONS["swiglu"]
    spoilt = replace(swiglu, fast_backends=(Backend("vendor", load), *swiglu.fast_backends))
    with runs.rehearsal(()), mock.patch.dict(OPERATIONS, swiglu=spoilt):
        return _outcome("swiglu")
