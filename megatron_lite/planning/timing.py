"""What a rank sends in a step, and an estimate of how long the step takes.

Each traced kernel takes as long as its FLOPs or its memory traffic, whichever is slower: a roofline model.
"""

from dataclasses import dataclass
from typing import NamedTuple

from megatron_lite.planning.hardware import CPU, GPUS_PER_NODE, Gpu
from megatron_lite.planning.operators import Launch, Unit
from megatron_lite.planning.tracing import ring_share
from megatron_lite.planning.workload import PipelineStage, Workload

MATMUL_EFFICIENCY = 0.55
"""Of the peak. Fitted to the speeds that OLMo-core has published for its 1B and 7B models on H100s."""
FLOAT8_SPEEDUP = 1.75
"""Of a matmul. Fitted to the gain that torchtitan has published for Llama 3.1 8B."""
FUSED_EFFICIENCY = 0.35
"""Of the peak, for attention and other matmuls inside a fused kernel. Assumed, like all that follow."""
VECTOR_EFFICIENCY = 0.1
"""Of the fp32 peak, for a scan."""
MEMORY_EFFICIENCY = 0.8
LINK_EFFICIENCY = 0.7
LAUNCH_SECONDS = 8e-6
"""What the host takes to launch a kernel. It runs ahead of the GPU, so this counts only where kernels are shorter."""
OFFLOADED_PARAMETERS_PER_SECOND = 1e9
"""Copied to the host, updated there and copied back."""
FP32_SLOWDOWN = 16
TF32_SLOWDOWN = 2

_PASSES_OVER_LOGITS = 3  # the statistics read them, and their gradient is read and written


class Traffic(NamedTuple):
    """Bytes that one rank sends in a step, to each of its groups."""

    tensor: float
    pipeline: float
    data: float
    expert: float
    context: float


class StepTime(NamedTuple):
    """Seconds."""

    compute: float
    communication: float
    """The part that is not hidden behind computation."""
    pipeline_bubble: float


def traffic(work: Workload, stage: PipelineStage) -> Traffic:
    layout, sizes, zero = work.layout, work.sizes, work.zero["stage"]
    is_first, is_last = stage.number == 0, stage.number == layout.pipe_size - 1

    costs = [work.statistics.block_cost(depth, layout) for depth in stage.depths]
    blocks = work.rows * sum(cost.sent for cost in costs)
    heads = 1 + 3 * work.args.model.mtp_heads  # an extra one sends as an MLP does, and as the first head
    ends = (is_first + is_last * heads) * 2 * ring_share(layout.tensor_size) * work.whole_stream_bytes
    pipeline = sizes.accumulation * (2 - is_first - is_last) * work.stream_bytes
    if is_first != is_last and not work.args.model.no_weight_tying:
        pipeline += work.value_bytes * work.vocabulary_parameters / (work.zero_ranks if zero else 1)

    wire, managed = 4 if work.args.precision.fp32_allreduce else work.value_bytes, stage.trained - stage.divided_experts
    gradients, reductions = managed * wire, sizes.accumulation if zero == 2 else 1
    if zero == 3:
        data = sizes.accumulation * (gradients + work.value_bytes * (2 * stage.parameters - work.kept_gathered(stage)))
    else:  # DeepSpeed all-reduces the gradients at stages 1 and 2 too, and then gathers the new weights
        data = 2 * gradients * reductions + (zero > 0) * work.value_bytes * managed
    data *= ring_share(work.zero_ranks)
    data += ring_share(work.expert_copies) * stage.divided_experts * (wire * reductions + work.value_bytes)
    data += _matrix_traffic(work, stage)
    rows = work.rows * sizes.accumulation
    expert, context = rows * sum(cost.dispatched for cost in costs), rows * sum(cost.exchanged for cost in costs)
    return Traffic(sizes.accumulation * (blocks + ends), pipeline, data, expert, context)


def _matrix_traffic(work: Workload, stage: PipelineStage) -> float:
    """In fp32: weights and gradients to the owners of whole matrices, and weights back to all that hold them."""
    owned, held = work.owned_share(stage), work.zero_shard(stage)
    holders = work.world_size // work.layout.pipe_size if work.zero["stage"] == 3 else work.layout.tensor_size
    return 4 * work.statistics.whole_matrices.share * (3 * owned * ring_share(holders) + held - owned)


@dataclass(frozen=True)
class TimeModel:
    gpu: Gpu
    scale: float = 1.0
    """A measured time over its estimate."""
    measurement: str | None = None
    """Where that came from, in words."""

    def step_time(self, work: Workload) -> StepTime:
        return self._stage_time(work, self.slowest_stage(work))

    def slowest_stage(self, work: Workload) -> PipelineStage:
        return max(work.stages, key=lambda stage: sum(self._stage_time(work, stage)))

    def compute_seconds(self, work: Workload, stage: PipelineStage) -> dict[str, float]:
        """In a step, by the type of layer."""
        seconds: dict[str, float] = {}
        for depth, count in work.kinds_of_blocks(stage).items():
            name, cost = work.args.model.layers[depth].name, work.statistics.block_cost(depth, work.layout)
            runs = work.sizes.accumulation * count * cost.repeats
            seconds[name] = seconds.get(name, 0) + runs * self._seconds(work, cost.launches)
        if stage.head_flops:
            seconds["head and loss"] = work.sizes.accumulation * self._seconds(work, _head(work, stage))
        seconds["optimizer"] = self._seconds(work, _optimizer(work, stage))
        if work.layout.zero_optimization.offloads and self.gpu is not CPU:
            seconds["offloading"] = work.zero_shard(stage) / OFFLOADED_PARAMETERS_PER_SECOND
        return {name: self.scale * each for name, each in seconds.items()}

    def peak_flops(self, work: Workload) -> float:
        if given := work.args.logging.peak_theoretical_tflops:
            return given * 1e12
        slowdown = TF32_SLOWDOWN if work.args.precision.allow_tf32 else FP32_SLOWDOWN
        return self.gpu.peak_flops / (slowdown if work.value_bytes == 4 and self.gpu is not CPU else 1)

    def assumptions(self, work: Workload) -> list[str]:
        gpu = self.gpu
        rates = (
            f"matmuls at {MATMUL_EFFICIENCY:.0%} of {self.peak_flops(work) / 1e12:,.0f} TFLOP/s, attention at "
            f"{FUSED_EFFICIENCY:.0%}, memory at {MEMORY_EFFICIENCY:.0%} of {gpu.memory_bandwidth:,g} GB/s: fitted to "
            "OLMo-core's published H100 speeds, and not measured here"
        )
        links = (
            f"{GPUS_PER_NODE} GPUs a node, each sending {LINK_EFFICIENCY:.0%} of {gpu.link:g} GB/s within it "
            f"and of {gpu.network:g} GB/s to other nodes, with no latency"
        )
        overlap = "ZeRO-3 and overlap_comm hide up to 3/4 of the data-parallel traffic; nothing else is hidden"
        lacks_float8 = bool(work.args.precision.float8_recipe) and not gpu.has_float8
        return [
            self.measurement or rates,
            *[links, overlap] * (work.world_size > 1 and gpu is not CPU),
            *[f"float8 is emulated, since the {gpu.name} has none"] * lacks_float8,
            "no time for evaluation, checkpoints or restarts",
        ]

    def _stage_time(self, work: Workload, stage: PipelineStage) -> StepTime:
        layout, sizes, sent = work.layout, work.sizes, traffic(work, stage)
        compute = sum(self.compute_seconds(work, stage).values())

        def seconds(size: float, ranks: int, stride: int) -> float:
            return self.scale * size / (LINK_EFFICIENCY * self.gpu.bandwidth(ranks, stride))

        model_parallel = seconds(sent.tensor, layout.tensor_size, 1)
        model_parallel += seconds(sent.pipeline, layout.pipe_size, layout.tensor_size * work.zero_ranks)
        model_parallel += seconds(sent.context, layout.context_size, layout.tensor_size)
        model_parallel += seconds(sent.expert, layout.expert_size, layout.tensor_size * layout.context_size)
        data_parallel = seconds(sent.data, work.zero_ranks, layout.tensor_size)
        if work.zero.get("overlap_comm", work.zero["stage"] == 3):
            data_parallel = max(data_parallel / 4, data_parallel - compute)
        bubble = (compute + model_parallel) * (layout.pipe_size - 1) / sizes.accumulation
        return StepTime(compute, model_parallel + data_parallel, bubble)

    def _seconds(self, work: Workload, launches: tuple[Launch, ...]) -> float:
        """For one micro-batch."""
        peak, micro = self.peak_flops(work), work.rows
        rates: dict[Unit, float] = {
            "matmul": MATMUL_EFFICIENCY * peak,
            "float8": MATMUL_EFFICIENCY * peak * (FLOAT8_SPEEDUP if self.gpu.has_float8 else 1),
            "fused": FUSED_EFFICIENCY * peak,
            "vector": VECTOR_EFFICIENCY * self.gpu.peak_flops / (1 if self.gpu is CPU else FP32_SLOWDOWN),
        }
        bandwidth = MEMORY_EFFICIENCY * self.gpu.memory_bandwidth * 1e9
        busy = sum(
            max(micro * each.flops / rates[each.unit], (micro * each.sample_bytes + each.fixed_bytes) / bandwidth)
            for each in launches
        )
        return max(busy, LAUNCH_SECONDS * len(launches))


def _head(work: Workload, stage: PipelineStage) -> tuple[Launch, ...]:
    length, matmuls = work.tokens // work.rows, 2 + work.statistics.whole.layers[-1].weight.requires_grad
    logits = length * work.vocabulary_rows * work.value_bytes * (1 + work.args.model.mtp_heads)
    return Launch("matmul", matmuls * length * stage.head_flops, 0, 0), Launch(
        "vector", 0, _PASSES_OVER_LOGITS * logits, 0
    )


def _optimizer(work: Workload, stage: PipelineStage) -> tuple[Launch, ...]:
    """Summing the micro-batches' gradients, then updating the master weights and the optimizer's state."""
    statistics, shard = work.statistics, work.zero_shard(stage)
    accumulation = 3 * work.value_bytes * stage.trained * (work.sizes.accumulation - 1)
    update = (
        2 * shard * (work.value_bytes + 2 * statistics.master_bytes + statistics.state_bytes + statistics.ema_bytes)
    )
    flops = statistics.whole_matrices.flops * work.owned_share(stage) / work.rows  # a launch's are per sample
    return Launch("vector", 0, 0, accumulation + update), *[Launch("matmul", flops, 0, 0)] * bool(flops)
