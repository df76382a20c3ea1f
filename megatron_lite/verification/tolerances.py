"""What counts as agreement, and which layer is to blame when there is none."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from megatron_lite.config import NeoXArgs

PRECISIONS = ("fp32", "tf32", "fp16", "bfloat16", "float8")


class Check(NamedTuple):
    title: str
    tolerances: tuple[float, ...]
    """For each of `PRECISIONS`."""
    meaning: str = ""
    """What a failure says about the layer."""


CHECKS = {
    # These four concern a plugin's layers and experts, and are measured in fp32 before the first step.
    "causal": Check("causality", (1e-4,) * 5, "The layer's output for a token depends on later tokens."),
    "rows": Check("independence of rows", (1e-3,) * 5, "The layer's output for a sample depends on the other samples."),
    "documents": Check("document boundaries", (1e-4,) * 5, "The layer sets masks_documents, but reads across them."),
    "cache": Check("decoding cache", (1e-3,) * 5, "The layer gives other outputs with context.state than without."),
    # The share of the choices that differ. Everything else is compared under the run's own.
    "routing": Check("choices of experts", (1e-2, 2e-2, 2e-2, 1e-1, 2e-1)),
    "loss": Check("loss", (1e-4, 2e-3, 2e-3, 1e-2, 5e-2)),
    "grad_norm": Check("gradient norm", (1e-4, 5e-3, 5e-3, 2e-2, 1e-1)),
    "output": Check("layer outputs", (1e-4, 5e-3, 5e-3, 2e-2, 1e-1)),
    "input_gradient": Check("layer input gradients", (1e-3, 1e-2, 1e-2, 5e-2, 2e-1)),
    "gradient": Check("parameter gradients", (1e-3, 2e-2, 2e-2, 5e-2, 2e-1)),
    "update": Check("optimizer updates", (5e-4, 5e-4, 5e-4, 5e-4, 5e-4)),
    "buffer": Check("updates of saved buffers", (1e-3, 2e-2, 2e-2, 5e-2, 2e-1)),
    "ema": Check("running average", (5e-4,) * 5),
    "copies": Check("copies of the weights", (1e-3, 2e-2, 2e-2, 2e-2, 2e-2)),
    "resumed_state": Check("resumed state", (0, 0, 0, 0, 0)),
    "resumed_loss": Check("resumed loss", (1e-5, 1e-4, 1e-4, 1e-4, 1e-3)),
    "resumed_update": Check("resumed update", (1e-3, 1e-2, 1e-2, 5e-2, 2e-1)),
}

_ROUNDING_MARGIN = 4
_WIDEST = 0.45  # so that a gradient that is half or twice what it should be never passes
_SMALL, _FP32_NOISE = 1e-2, 1e-7  # as shares of the whole gradient's norm


class Measurement(NamedTuple):
    check: str
    name: str
    """Of the layer or the parameter, if the check has one."""
    step: int
    rank: int
    error: float
    size: float = 0.0
    """What the error is relative to. The largest over all steps and ranks counts, since one may be small by chance."""
    rounding: float = 0.0
    """The error of the reference kernels in the run's precision."""


class Finding(NamedTuple):
    check: str
    name: str
    step: int
    rank: int
    difference: float
    tolerance: float
    rounding: float
    size: float

    @property
    def agrees(self) -> bool:
        return self.difference <= self.tolerance

    @property
    def severity(self) -> tuple[bool, float]:
        return not self.agrees, _ratio(self.difference, self.tolerance)


def precision_of(args: NeoXArgs, dtype: torch.dtype, device: torch.device) -> str:
    if args.precision.float8_recipe:
        return "float8"
    if dtype != torch.float32:
        return "fp16" if dtype == torch.float16 else "bfloat16"
    # A GPU kernel may round to TF32 whatever the config says. One input that rounds across ReLU's kink does as much.
    return (
        "tf32" if device.type == "cuda" or not all(each.config.is_smooth for each in args.model.sublayers) else "fp32"
    )


def judge(measurements: Iterable[Measurement], precision: str) -> list[Finding]:
    """A tolerance is the table's, or if that is more, a few times what rounding does to the reference kernels."""
    groups = defaultdict(list)
    for each in measurements:
        groups[each.check, each.name].append(each)
    whole = _largest(each.size for each in groups.get(("grad_norm", ""), ()))

    findings = []
    for (check, name), group in groups.items():
        size, widest = _largest(each.size for each in group), _WIDEST
        least = CHECKS[check].tolerances[PRECISIONS.index(precision)]
        if check == "gradient" and size < _SMALL * whole:
            # What is left of terms that cancel, as in a scan's decay rates. A key bias's is nothing but rounding.
            least = min(_ROUNDING_MARGIN * least, widest)
            size = max(size, _FP32_NOISE * whole / least)
            widest *= _SMALL * whole / size
        rounding = _ratio(_largest(each.rounding for each in group), size)
        # What is all rounding, a fused kernel may round in quite another way.
        tolerance = widest if rounding > 1 else max(least, min(_ROUNDING_MARGIN * rounding, widest))
        findings += [
            Finding(check, name, each.step, each.rank, _ratio(each.error, size), tolerance, rounding, size)
            for each in group
        ]
    return findings


def first_fault(findings: list[Finding], layers: list[str]) -> tuple[Finding, str | None] | None:
    """The disagreement from which the others follow, and its layer. `layers` are in the order of the forward pass."""

    def layer_of(finding: Finding) -> str | None:
        name = layers[-1] if finding.check == "loss" else finding.name
        return next((layer for layer in layers if f"{name}.".startswith(f"{layer}.")), None)

    def moment(finding: Finding) -> tuple[float, ...]:
        depth, checks = layers.index(layer_of(finding) or layers[0]), list(CHECKS)
        within_step: tuple[int, ...]
        if finding.check in ("routing", "output", "loss"):
            within_step = 0, depth, finding.check != "routing"
        elif finding.check in ("gradient", "input_gradient"):
            within_step = 1, -depth, finding.check == "input_gradient"
        else:
            within_step = 2 + checks.index(finding.check), depth, 0
        return finding.step, *within_step, -finding.severity[1]

    first = min((each for each in findings if not each.agrees), key=moment, default=None)
    return None if first is None else (first, layer_of(first))


def _largest(values: Iterable[float]) -> float:
    return max(filter(math.isfinite, values), default=0.0)


def _ratio(error: float, size: float) -> float:
    """Infinite for a NaN, so that it sorts last."""
    return 0.0 if error == 0 else error / size if size and not math.isnan(error) else math.inf
