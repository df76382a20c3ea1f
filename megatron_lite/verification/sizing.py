"""Shrink a run until its reference is quick and fits in memory. A small run stays as it is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_lite.config import NeoXArgs
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.model import Build, Context, LanguageModel
from megatron_lite.model.float8 import ALIGNMENT
from megatron_lite.model.linear import Linear
from megatron_lite.training.optim.assignment import Optimizers
from megatron_lite.training.optim.matrices import matrices_in
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.units import format_bytes
from megatron_lite.verification.reference import reference_build
from megatron_lite.verification.schedules import cycling_keys


class _Speed(NamedTuple):
    """Round guesses, not timings, so that a config shrinks alike on every machine of a kind."""

    seconds_per_step: float
    operators: float
    bytes: float
    flops: float
    parameters: float
    """Drawn, compared, saved and read back."""


_SPEEDS = {"cuda": _Speed(7, 1.5e5, 7e11, 3e13, 2e8), "cpu": _Speed(10, 1e5, 3e9, 5e10, 1e7)}
_PASSES = 8  # forward, again, and backward at twice that; in fp32, and in the run's precision
_UPDATE_PASSES = 3  # Muon's iteration in float64 at half the speed, and with the run's rounding
_BYTES_PER_PARAMETER = 28  # the weights and gradients of both, and two moments
_MEMORY_SHARE = 0.4  # the rest is the run's
_LARGEST_CPU_PASS = 1 << 30


@dataclass(frozen=True)
class Sizing:
    depths: list[int]
    """The layers that are kept, by their indices in the config."""
    sizes: BatchSizes
    reference_rows: int
    """The samples in one pass of the reference."""
    reference_device: str

    def apply(self, args: NeoXArgs) -> NeoXArgs:
        keys: dict[str, Any] = {
            **args.model.keys_for_layers(self.depths),
            "max_position_embeddings": args.model.max_position_embeddings,
            "seq_length": self.sizes.seq_length,
            "train_micro_batch_size_per_gpu": self.sizes.micro,
            "gradient_accumulation_steps": self.sizes.accumulation,
            "train_batch_size": None,
            "batch_size": None,
            **cycling_keys(args, self.sizes, _length_unit(args)),
        }
        if not args.data.allow_chopped and self.sizes.seq_length != args.batch.seq_length:
            keys["allow_chopped"] = True
        if len(self.depths) < args.model.num_layers and any(in_float8 := _float8_layers(args)):
            keys["float8_filter"] = [
                f"blocks.{new}.{name}" for new, old in enumerate(self.depths) for name in in_float8[old]
            ]
        return args.with_keys(**keys)

    def changes(self, args: NeoXArgs, world_size: int) -> dict[str, list[int]]:
        """Each key that was lowered, with its value before and after."""
        before = args.batch.largest(args.batch_sizes(world_size))
        keys = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        pairs = dict(zip((*keys, "", "seq_length"), zip(before, self.sizes, strict=True), strict=True))
        pairs["num_layers"] = args.model.num_layers, len(self.depths)
        return {key: [old, new] for key, (old, new) in pairs.items() if old != new}

    def original_name(self, name: str) -> str:
        """What the config as written calls a layer or a parameter of the shrunk model."""
        if not name.startswith("blocks."):
            return name
        _, depth, *rest = name.split(".")
        return ".".join(["blocks", str(self.depths[int(depth)]), *rest])


def choose_sizing(args: NeoXArgs, world_size: int, device: torch.device, min_length: int = 0) -> Sizing:
    costs = _Costs(args, device)
    for place in dict.fromkeys((device.type, "cpu")):
        memory = torch.cuda.mem_get_info(device)[0] if place == "cuda" else psutil.virtual_memory().total
        for depths, sizes in _smaller_and_smaller(args, args.batch.largest(args.batch_sizes(world_size)), min_length):
            room = _MEMORY_SHARE * memory - _BYTES_PER_PARAMETER * costs.parameters(depths)
            row = costs.bytes_of_a_row(sizes.seq_length)
            rows = int(min(room, max(row, _LARGEST_CPU_PASS) if place == "cpu" else room) // row)
            if rows > 0 and costs.seconds(depths, sizes, rows, _SPEEDS[place]) <= _SPEEDS[place].seconds_per_step:
                break
        if rows > 0:
            return Sizing(depths, sizes, rows, place)
    raise UserError(
        f"even with {len(depths)} layers the reference has {costs.parameters(depths):,} parameters, too many for the "
        f"{format_bytes(memory)} of this machine. Verify a narrower model, or one with fewer pipeline stages"
    )


def _smaller_and_smaller(args: NeoXArgs, sizes: BatchSizes, min_length: int) -> Iterator[tuple[list[int], BatchSizes]]:
    """First goes what only repeats. The shapes that the kernels see change last."""
    kinds = list(zip(args.model.layers, _float8_layers(args), strict=True))
    firsts = {kinds.index(kind) for kind in kinds}
    by_need = sorted(range(len(kinds)), key=lambda depth: depth not in firsts)
    depths = sorted(by_need)
    yield depths, sizes
    yield depths, (sizes := sizes._replace(accumulation=min(2, sizes.accumulation)))
    while len(depths) > (fewest := max(2, len(firsts), args.layout.pipe_size)):
        yield (depths := sorted(by_need[: max(fewest, len(depths) // 2)])), sizes

    unit, common = _length_unit(args), math.gcd(*args.batch.lengths)
    multiple = math.gcd(unit, sizes.micro * common)
    # A cut could leave an example no response, and KTO needs two examples.
    for fewest_rows, shortest in ((2, sizes.seq_length),) if args.loss.examples else ((2, 256), (1, 32)):
        while (micro := sizes.micro // 2) >= fewest_rows and micro * math.gcd(common, sizes.seq_length) % multiple == 0:
            yield depths, (sizes := sizes._replace(micro=micro))
        while (length := sizes.seq_length // 2 // unit * unit) >= max(shortest, min_length):
            yield depths, (sizes := sizes._replace(seq_length=length))


def _length_unit(args: NeoXArgs) -> int:
    """Sequence and context parallelism and float8 divide a micro-batch's tokens."""
    return ALIGNMENT * args.layout.tensor_size * args.layout.context_size


def _float8_layers(args: NeoXArgs) -> list[tuple[str, ...]]:
    """For each decoder layer, the linear layers that `float8_filter` names."""
    patterns = args.precision.float8_filter or ()
    return [
        tuple(
            name
            for name, layer in block.named_modules()
            if isinstance(layer, Linear) and any(fnmatchcase(f"blocks.{depth}.{name}", each) for each in patterns)
        )
        for depth, block in LanguageModel(Build(args.model)).blocks.items()
    ]


class _Costs:
    """Of the reference. Each kind of layer is run on a few tokens, so no type has to be known here."""

    def __init__(self, args: NeoXArgs, device: torch.device) -> None:
        self._whole = LanguageModel(Build(args.model))
        self._types = [args.model.first_like(depth) for depth in range(args.model.num_layers)]
        self._optimizers = Optimizers(args.optimization)
        self._curves = {depth: _fit_layer(args, depth, device) for depth in set(self._types)}

    def parameters(self, depths: list[int]) -> int:
        return self._whole.parameter_count - self._in_layers(set(range(len(self._types))) - set(depths))

    def bytes_of_a_row(self, length: int) -> float:
        return max(self._logit_bytes(length), *(np.polyval(each, length)[1] for each in self._curves.values()))

    def seconds(self, depths: list[int], sizes: BatchSizes, rows: int, speed: _Speed) -> float:
        length = sizes.seq_length
        operators, written = np.sum([np.polyval(self._curves[self._types[each]], length) for each in depths], axis=0)
        layers = [self._whole.layers[-1], *(self._whole.layers[1 + depth] for depth in depths)]
        forward = (
            math.ceil(sizes.samples / rows) * operators / speed.operators
            + sizes.samples * (written + self._logit_bytes(length) / 4) / speed.bytes
            + sizes.tokens * sum(layer.flops_per_token(length) for layer in layers) / speed.flops
        )
        updates = _UPDATE_PASSES * self._update_flops(depths) / speed.flops
        return _PASSES * forward + updates + self._in_layers(set(depths)) / speed.parameters

    def _update_flops(self, depths: list[int]) -> int:
        names, optimizer = tuple(f"blocks.{depth}." for depth in depths), self._optimizers.matrix
        specs = (spec for name, spec in self._whole.specs.items() if name.startswith(names))
        matrices = (each for spec in filter(self._optimizers.takes_whole, specs) for each in matrices_in(spec.sharding))
        return sum(optimizer.flops(*each.region.shape) for each in matrices) if optimizer else 0

    def _in_layers(self, depths: set[int]) -> int:
        names = tuple(f"blocks.{depth}." for depth in depths)
        return sum(spec.sharding.numel for name, spec in self._whole.specs.items() if name.startswith(names))

    def _logit_bytes(self, length: int) -> int:
        return 5 * 4 * length * self._whole.config.vocab_size * (1 + self._whole.config.mtp_heads)


def _fit_layer(args: NeoXArgs, depth: int, device: torch.device) -> np.ndarray:
    """For one row, the operators that a forward pass calls and the bytes that they write, as quadratics in length."""
    lengths, counts = (4, 8, 12), []
    args = args.with_keys(max_position_embeddings=max(args.model.max_position_embeddings, *lengths))
    model = LanguageModel(reference_build(args, device, torch.float32), range(depth, depth + 1))
    model.allocate(device, torch.float32, layer := model.blocks[str(depth)])
    for length in (lengths[-1], *lengths):  # the first call may fill tables
        x = torch.zeros(length, args.model.hidden_size, device=device)
        with _Counter() as counter:
            layer(x, Context((1, length)))
        counts.append((counter.operators, counter.bytes))
    return np.polyfit(lengths, counts[1:], 2).round(3).clip(min=0)


class _Counter(TorchDispatchMode):
    operators = bytes = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        self.operators += 1
        if isinstance(result, Tensor) and not operator.is_view:
            self.bytes += result.nbytes
        return result
