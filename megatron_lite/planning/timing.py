"""What a rank sends in a step, and an estimate of how long the step takes on a named GPU."""

from typing import NamedTuple

import numpy as np

from megatron_lite.planning.hardware import GPUS_PER_NODE, Gpu
from megatron_lite.planning.tracing import ring_share
from megatron_lite.planning.workload import PipelineStage, Workload

PUBLISHED_MFU = {2048: 0.40, 4096: 0.47}
"""By hidden size, in bf16 on H100s. OLMo-core reports 39 to 41% for its 1B model and 47 to 48% for its 7B, and
Megatron-LM at most 47% for larger ones."""

LINK_EFFICIENCY = 0.7
FP32_SLOWDOWN = 16
TF32_SLOWDOWN = 2


class Traffic(NamedTuple):
    """Bytes that one rank sends in a step, to each of its groups."""

    tensor: float
    pipeline: float
    data: float


class StepTime(NamedTuple):
    """Seconds."""

    compute: float
    communication: float
    """The part that is not hidden behind computation."""
    pipeline_bubble: float


def traffic(work: Workload, stage: PipelineStage) -> Traffic:
    layout, sizes, zero = work.layout, work.sizes, work.zero["stage"]
    is_first, is_last = stage.number == 0, stage.number == layout.pipe_size - 1

    blocks = sizes.micro * sum(work.statistics.block_cost(depth, layout).sent for depth in stage.depths)
    ends = (is_first + is_last) * 2 * ring_share(layout.tensor_size) * work.whole_stream_bytes
    pipeline = sizes.accumulation * (2 - is_first - is_last) * work.stream_bytes
    if is_first != is_last and not work.args.model.no_weight_tying:
        pipeline += work.value_bytes * work.vocabulary_parameters / (sizes.replicas if zero else 1)

    gradients = stage.trained * (4 if work.args.precision.fp32_allreduce else work.value_bytes)
    if zero == 3:
        data = sizes.accumulation * (gradients + work.value_bytes * (2 * stage.parameters - work.kept_gathered(stage)))
    else:  # DeepSpeed all-reduces the gradients at stages 1 and 2 too, and then gathers the new weights
        data = 2 * gradients * (sizes.accumulation if zero == 2 else 1) + (zero > 0) * work.value_bytes * stage.trained
    return Traffic(sizes.accumulation * (blocks + ends), pipeline, ring_share(sizes.replicas) * data)


def step_time(work: Workload, gpu: Gpu) -> StepTime:
    return max((_stage_time(work, stage, gpu) for stage in work.stages), key=sum)


def _stage_time(work: Workload, stage: PipelineStage, gpu: Gpu) -> StepTime:
    layout, sizes, sent = work.layout, work.sizes, traffic(work, stage)
    repeats = layout.checkpoint_activations and not layout.checkpoint_selectively
    flops = sizes.accumulation * work.tokens * ((3 + repeats) * stage.forward_flops + 3 * stage.head_flops)
    compute = flops / (efficiency(work) * peak_flops(work, gpu))

    def seconds(size: float, ranks: int, stride: int) -> float:
        return size / (LINK_EFFICIENCY * gpu.bandwidth(ranks, stride))

    within_replica = seconds(sent.tensor, layout.tensor_size, 1)
    within_replica += seconds(sent.pipeline, layout.pipe_size, layout.tensor_size * sizes.replicas)
    between_replicas = seconds(sent.data, sizes.replicas, layout.tensor_size)
    if work.zero.get("overlap_comm", work.zero["stage"] == 3):
        between_replicas = max(between_replicas / 4, between_replicas - compute)
    bubble = (compute + within_replica) * (layout.pipe_size - 1) / sizes.accumulation
    return StepTime(compute, within_replica + between_replicas, bubble)


def efficiency(work: Workload) -> float:
    """The share of the peak at which a rank computes."""
    return float(np.interp(work.args.model.hidden_size, list(PUBLISHED_MFU), list(PUBLISHED_MFU.values())))


def peak_flops(work: Workload, gpu: Gpu) -> float:
    if given := work.args.logging.peak_theoretical_tflops:
        return given * 1e12
    slowdown = TF32_SLOWDOWN if work.args.precision.allow_tf32 else FP32_SLOWDOWN
    return gpu.peak_flops / (slowdown if work.value_bytes == 4 else 1)


def assumptions(work: Workload, gpu: Gpu) -> list[str]:
    return [
        f"{efficiency(work):.0%} of {peak_flops(work, gpu) / 1e12:,.0f} TFLOP/s, set from the bf16 MFUs that OLMo-core "
        "and Megatron-LM have published for H100s, and not measured here",
        "all layers are equally efficient; Mamba, and models narrower than 2,048, will be slower",
        f"{GPUS_PER_NODE} GPUs a node, each sending {LINK_EFFICIENCY:.0%} of {gpu.link:g} GB/s within it "
        f"and of {gpu.network:g} GB/s to other nodes, with no latency",
        "ZeRO-3 and overlap_comm hide up to 3/4 of the replicas' traffic behind computation; nothing else is hidden",
        "no time for the optimizer, offloading, selective recomputation, evaluation, checkpoints or restarts",
    ]
