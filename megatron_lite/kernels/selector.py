"""Choose a back end for each operation, and keep the reasons."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import torch

from megatron_lite.errors import ConfigError
from megatron_lite.kernels.backend import Backend, Example, Kernel, Operation, Request
from megatron_lite.kernels.comparison import TOLERANCES, errors_against_reference
from megatron_lite.kernels.operations import OPERATIONS

# GPUs may round the inputs of an fp32 matrix product to TF32, which is as coarse as fp16.
_SMALLEST_GPU_TOLERANCE = TOLERANCES[torch.float16]


@dataclass(frozen=True)
class Choice:
    operation: str
    backend: str
    passed_over: dict[str, str]
    """Back ends for this device that would have been preferred, each with the reason why it was not used."""

    def __str__(self) -> str:
        reasons = "; ".join(f"not {name}: {reason}" for name, reason in self.passed_over.items())
        return f"{self.operation}: {self.backend}" + (f" ({reasons})" if reasons else "")


@dataclass(frozen=True)
class SelfTestResult:
    operation: str
    backend: str
    reason: str | None
    """Why the back end cannot be used; None if it can."""
    error: float | None = None
    """The largest relative error of its results and gradients; None if it did not run."""
    broken: bool = False
    """It claims to serve the request, yet raised or gave wrong values."""

    @property
    def verdict(self) -> str:
        return self.reason or f"ok, relative error {self.error:.1e}"


class KernelSelector:
    """Hands out the best kernel that can do each job. `forced` maps an operation's name to a back end's name."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        documents: bool = False,
        forced: Mapping[str, str] | None = None,
        compiled: bool = False,
    ) -> None:
        self.choices: list[Choice] = []
        self._request = Request(torch.device(device), dtype, documents, compiled=compiled)
        self._forced = dict(forced or {})
        self._selected: dict[tuple[Any, ...], Kernel] = {}
        for operation, backend in self._forced.items():
            _check_name("operation", operation, OPERATIONS)
            _check_name(f"{operation} back end", backend, [known.name for known in OPERATIONS[operation].backends])

    def select(self, operation_name: str, fused: bool = True, **needs: Any) -> Kernel:
        """The kernel for an operation. Without `fused`, only `plain` back ends are candidates, unless forced."""
        key = (operation_name, fused, *sorted(needs.items()))
        if key not in self._selected:
            self._selected[key] = self._choose(OPERATIONS[operation_name], fused, replace(self._request, needs=needs))
        return self._selected[key]

    def self_test(self, operation_name: str) -> list[SelfTestResult]:
        """Run every back end of an operation on a small input."""
        operation = OPERATIONS[operation_name]
        return [self._test(operation, backend, self._request) for backend in operation.backends]

    def _choose(self, operation: Operation, fused: bool, request: Request) -> Kernel:
        if forced := self._forced.get(operation.name):
            candidates = [backend for backend in operation.backends if backend.name == forced]
        else:
            here = (None, request.device.type)
            candidates = [each for each in operation.backends if each.device in here and (fused or each.plain)]

        passed_over: dict[str, str] = {}
        for backend in candidates:
            # An import proves nothing on a GPU: a package built for another PyTorch or card fails only when called.
            must_run = request.device.type == "cuda" and backend.name != "reference"
            reason = self._test(operation, backend, request).reason if must_run else _failure_to_load(backend, request)
            if reason is None:
                kernel = backend.load()
                if (choice := Choice(operation.name, backend.name, passed_over)) not in self.choices:
                    self.choices.append(choice)
                return kernel
            passed_over[backend.name] = reason
        raise ConfigError(
            f"kernel_backends asks for '{forced}' to do {operation.name}, which it cannot: {reason}. "
            "Remove that entry to have a back end chosen for you."
        )

    def _test(self, operation: Operation, backend: Backend, request: Request) -> SelfTestResult:
        result = functools.partial(SelfTestResult, operation.name, backend.name)
        if reason := backend.refusal(request):
            return result(reason)
        try:
            kernel = backend.load()
            # Selection must not depend on its caller's mode, nor move the random state that dropout uses.
            gpus = [request.device] if request.device.type == "cuda" else []
            with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"), torch.random.fork_rng(gpus):
                errors = errors_against_reference(kernel, operation.reference, operation.example(Example(request)))
        except Exception as failure:  # Whatever a broken install raises, the next back end must get its turn.
            return result(f"its self-test raised {_in_one_line(failure)}", broken=True)
        worst = max(errors, key=errors.__getitem__)
        tolerance = max(TOLERANCES[request.dtype], _SMALLEST_GPU_TOLERANCE if gpus else 0.0)
        if errors[worst] > tolerance:
            return result(f"its self-test gave a wrong {worst} (off by {errors[worst]:.1e})", errors[worst], True)
        return result(None, errors[worst])


def _failure_to_load(backend: Backend, request: Request) -> str | None:
    if reason := backend.refusal(request):
        return reason
    try:
        backend.load()
    except (ImportError, OSError) as failure:
        return f"loading it raised {_in_one_line(failure)}"
    return None


def _in_one_line(failure: Exception) -> str:
    return f"{type(failure).__name__}: {next(iter(str(failure).strip().splitlines()), '')}"


def usual_dtype(device: torch.device) -> torch.dtype:
    """16 bits on a GPU, else fp32."""
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _check_name(kind: str, name: str, known: Iterable[str]) -> None:
    if name not in known:
        nearest = get_close_matches(str(name), known, n=1)
        hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
        raise ConfigError(f"kernel_backends: there is no {kind} '{name}'.{hint} The choices are: {', '.join(known)}.")
