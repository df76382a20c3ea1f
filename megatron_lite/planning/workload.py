"""A model under one layout, reduced to the sizes from which memory, traffic and time follow."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from megatron_lite.config import NeoXArgs
from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.schedule import BatchConfig, BatchSizes
from megatron_lite.model import Build, LanguageModel
from megatron_lite.model.adaptation import adapt
from megatron_lite.model.float8 import choose_layers
from megatron_lite.model.parameters import ParameterSpec
from megatron_lite.model.stages import balance_stages
from megatron_lite.parallel.mesh import Group
from megatron_lite.planning.tracing import BlockCost, trace_block
from megatron_lite.training.assembly import DTYPES
from megatron_lite.training.engine.deepspeed_config import engine_config
from megatron_lite.training.optim.assignment import Optimizers
from megatron_lite.training.optim.matrices import matrices_in


class PipelineStage(NamedTuple):
    """One pipeline stage. The counts are those of one of its ranks, before ZeRO."""

    number: int
    depths: range
    parameters: int
    trained: int
    divided_experts: int
    """Of the trained parameters, those that expert parallelism has divided."""
    largest_block: int
    head_flops: float
    """Per token, forward."""


class WholeMatrixCost(NamedTuple):
    """Of an optimizer such as Muon. All but the last are for each trained parameter, on average."""

    share: float
    state_bytes: float
    flops: float
    largest: int
    """The elements of one matrix."""


class ModelStatistics:
    """The model's counts and traces. Layouts share them, which makes a search quick."""

    def __init__(self, args: NeoXArgs, device: torch.device) -> None:
        self.args, self.device = args, device
        keeps_format = device.type != "cpu" or args.precision.force_precision
        self.dtype = DTYPES[args.precision.format] if keeps_format else torch.float32
        self.whole = adapt(LanguageModel(Build(args.model)), args.adaptation)
        self.seq_length = args.batch.seq_length or args.model.max_position_embeddings
        self._costs: dict[tuple[Any, ...], BlockCost] = {}
        self._float8: dict[int, set[str]] = {}
        self._stages: dict[tuple[int, int, int], list[PipelineStage]] = {}

    @property
    def master_bytes(self) -> int:
        return 2 if self.dtype == torch.bfloat16 and self.args.precision.pure_bf16 else 4

    @cached_property
    def state_bytes(self) -> float:
        """The optimizer's, for each trained parameter on average. Adam's if the config names no optimizer."""
        if self.args.optimization.optimizer is None:
            return 2 * self.master_bytes
        optimizers = Optimizers(self.args.optimization)
        return sum(optimizers.state_bytes(spec, self.master_bytes) for spec in self._trained) / self._trained_count

    @property
    def ema_bytes(self) -> int:
        return 4 * self.args.optimization.keeps_ema

    @cached_property
    def whole_matrices(self) -> WholeMatrixCost:
        optimizers = Optimizers(self.args.optimization) if self.args.optimization.optimizer else None
        if optimizers is None or optimizers.matrix is None:
            return WholeMatrixCost(0, 0, 0, 0)
        taken = list(filter(optimizers.takes_whole, self._trained))
        shapes = [matrix.region.shape for spec in taken for matrix in matrices_in(spec.sharding)]
        sizes, flops = list(map(math.prod, shapes)), sum(optimizers.matrix.flops(*shape) for shape in shapes)
        state, count = sum(optimizers.state_bytes(spec, 4) for spec in taken), self._trained_count
        return WholeMatrixCost(sum(sizes) / count, state / count, flops / count, max(sizes, default=0))

    @cached_property
    def _trained(self) -> list[ParameterSpec]:
        return [spec for name, spec in self.whole.specs.items() if self.whole.weights[name].requires_grad]

    @cached_property
    def _trained_count(self) -> int:
        return max(1, sum(spec.sharding.numel for spec in self._trained))

    def block_cost(self, depth: int, layout: LayoutConfig) -> BlockCost:
        float8 = self._float8_layers(depth, layout.tensor_size)
        key = (
            *(self.args.model.first_like(depth), float8, layout.tensor_size, layout.sequence_parallel),
            layout.context_size,
            layout.expert_size if any(each.expert_count for each in self.args.model.layers[depth].sublayers) else 1,
            *(layout.checkpoint_activations, layout.checkpoint_selectively),
        )
        if key not in self._costs:
            self._costs[key] = trace_block(self.args, depth, layout, self.dtype, self.device.type == "cuda", float8)
        return self._costs[key]

    def _float8_layers(self, depth: int, tp_size: int) -> frozenset[str]:
        """By their names within that block."""
        precision, prefix = self.args.precision, f"blocks.{depth}."
        if precision.float8_recipe and tp_size not in self._float8:
            with self.args.explaining():
                self._float8[tp_size] = choose_layers(self.whole, precision.float8_filter, tp_size)
        return frozenset(name.removeprefix(prefix) for name in self._float8.get(tp_size, ()) if name.startswith(prefix))

    def stages(self, layout: LayoutConfig) -> list[PipelineStage]:
        tensor, pipe, expert = key = layout.tensor_size, layout.pipe_size, layout.expert_size
        if key not in self._stages:
            ranges = balance_stages(self.whole, self.seq_length, pipe)
            self._stages[key] = [self._stage(index, depths, tensor, expert) for index, depths in enumerate(ranges)]
        return self._stages[key]

    def _stage(self, index: int, depths: range, tensor: int, expert: int) -> PipelineStage:
        axes = {"tp": Group(size=tensor), "ep": Group(size=expert)}

        def count(weights: Iterable[nn.Parameter]) -> int:
            return sum(math.prod(vars(weight)["spec"].local_shape(axes)) for weight in weights)

        embedding, *blocks, head = self.whole.layers
        own, is_last = blocks[depths.start : depths.stop], depths.stop == len(blocks)
        weights = {each for layer in [embedding] * (index == 0) + own + [head] * is_last for each in layer.parameters()}
        trained = [weight for weight in weights if weight.requires_grad]
        return PipelineStage(
            index,
            depths,
            parameters=count(weights),
            trained=count(trained),
            divided_experts=count(weight for weight in trained if expert > 1 and vars(weight)["spec"].is_expert),
            largest_block=max(count(block.parameters()) for block in own),
            head_flops=is_last * head.flops_per_token(self.seq_length) / tensor,
        )


@dataclass(frozen=True)
class Workload:
    statistics: ModelStatistics
    args: NeoXArgs
    """The config of `statistics`, or that with another layout and micro-batch."""
    sizes: BatchSizes
    """Under a schedule, those of its largest step."""
    zero: dict[str, Any]
    """ZeRO's options, as DeepSpeed would get them."""

    @classmethod
    def of(cls, statistics: ModelStatistics, args: NeoXArgs, world_size: int) -> "Workload":
        sizes = args.batch.largest(args.batch_sizes(world_size))
        config = engine_config(args, statistics.dtype, sizes, statistics.device, statistics.whole)
        return cls(statistics, args, sizes, config["zero_optimization"])

    def with_keys(self, keys: dict[str, Any]) -> "Workload":
        """The model is traced anew unless the keys are all of the layout or the batch."""
        args = with_keys(self.args, keys)
        is_same_model = {key.partition(".")[0] for key in keys} <= {
            *LayoutConfig.model_fields,
            *BatchConfig.model_fields,
        }
        statistics = self.statistics if is_same_model else ModelStatistics(args, self.statistics.device)
        return Workload.of(statistics, args, self.world_size)

    @property
    def world_size(self) -> int:
        return self.layout.ranks_per_sample * self.sizes.dp_size

    @property
    def zero_ranks(self) -> int:
        """The data- and context-parallel ranks, which hold the same weights."""
        return self.sizes.dp_size * self.layout.context_size

    @property
    def layout(self) -> LayoutConfig:
        return self.args.layout

    @property
    def stages(self) -> list[PipelineStage]:
        return self.statistics.stages(self.layout)

    @property
    def value_bytes(self) -> int:
        return self.statistics.dtype.itemsize

    @property
    def rows(self) -> int:
        """The sequences in a micro-batch, of which a pair has two. Each is taken to fill `seq_length`."""
        return self.sizes.micro * self.args.loss.sequences_per_sample

    @property
    def step_tokens(self) -> int:
        return self.sizes.tokens * self.args.loss.sequences_per_sample

    @property
    def tokens(self) -> int:
        """In one context-parallel rank's part of a micro-batch."""
        return self.rows * self.sizes.seq_length // self.layout.context_size

    @property
    def whole_stream_bytes(self) -> int:
        return self.tokens * self.args.model.hidden_size * self.value_bytes

    @property
    def stream_bytes(self) -> float:
        """One rank's residual stream."""
        return self.whole_stream_bytes / (self.layout.tensor_size if self.layout.sequence_parallel else 1)

    @property
    def vocabulary_rows(self) -> int:
        return math.ceil(self.args.model.vocab_size / self.layout.tensor_size)

    @property
    def vocabulary_parameters(self) -> int:
        """In one rank's part of the embedding, or of the head."""
        return self.vocabulary_rows * self.args.model.hidden_size

    def kinds_of_blocks(self, stage: PipelineStage) -> Counter[int]:
        """The depth of one block of each kind, and how many the stage has of it."""
        chosen_by_name = self.args.precision.float8_filter is not None
        return Counter(stage.depths if chosen_by_name else map(self.args.model.first_like, stage.depths))

    @property
    def expert_copies(self) -> int:
        """The ranks that hold the same experts."""
        return self.zero_ranks // self.layout.expert_size

    def zero_shard(self, stage: PipelineStage) -> float:
        """The parameters that one rank updates. Divided experts are sharded at every ZeRO stage."""
        others = stage.trained - stage.divided_experts
        return others / (self.zero_ranks if self.zero["stage"] else 1) + stage.divided_experts / self.expert_copies

    def owned_share(self, stage: PipelineStage) -> float:
        """The parameters of which one rank owns the whole matrices. Those are divided at ZeRO stage 0 too."""
        return replace(self, zero=self.zero | {"stage": 1}).zero_shard(stage)

    def kept_gathered(self, stage: PipelineStage) -> float:
        """The parameters that ZeRO-3 does not release after the forward pass, since it will soon need them again."""
        return min(stage.parameters, self.zero.get("stage3_max_reuse_distance", 1e9) / 2)


def with_keys(args: NeoXArgs, keys: dict[str, Any]) -> NeoXArgs:
    """As `--set` would: a key such as `zero_optimization.stage` changes one entry of that block."""
    flat = {key: value for key, value in keys.items() if "." not in key}
    if zero := {key.removeprefix("zero_optimization."): keys[key] for key in keys.keys() - flat.keys()}:
        flat["zero_optimization"] = args.layout.zero_optimization.model_dump(exclude_defaults=True) | zero
    return args.with_keys(**flat)
