"""The memory of the fullest rank at the fullest moment of a step."""

from typing import NamedTuple

import torch

from megatron_lite.allocator import largest_reused_bytes
from megatron_lite.kernels.linear_cross_entropy.chunked import LOGITS_PER_CHUNK
from megatron_lite.model.future_heads import EXPANSION
from megatron_lite.planning.workload import PipelineStage, Workload
from megatron_lite.training.engine.whole_matrices import ROUND_BYTES_PER_ELEMENT, ROUND_ELEMENTS

CPU_PROCESS_BYTES = 580e6
"""Python with torch, DeepSpeed and the compiled kernels loaded, as measured on Linux."""

HEAP_HOLES = 0.1
"""What the holes between tensors add to glibc's heap. Like the next one, it is fitted to measured runs."""

UNREUSED = 0.35
"""The share of what a forward pass frees that stays in the heap, unused."""

_DEEPSPEED_BUCKET = 5e8  # elements
_PASSING = ("gradients", "activations", "buffers")


class Memory(NamedTuple):
    kinds: dict[str, int]
    stage: int
    moment: str
    offloaded: int
    """Bytes that a GPU's rank keeps on its host."""

    @property
    def total(self) -> int:
        return sum(self.kinds.values())


def peak_memory(work: Workload) -> Memory:
    return max((memory for stage in work.stages for memory in _moments(work, stage)), key=lambda each: each.total)


def _moments(work: Workload, stage: PipelineStage) -> list[Memory]:
    statistics, value, zero = work.statistics, work.value_bytes, work.zero["stage"]
    on_cpu, offloads = statistics.device.type == "cpu", work.layout.zero_optimization.offloads
    shard = work.zero_shard(stage)
    masters = shard * statistics.master_bytes if zero else 0
    state = shard * statistics.state_bytes - (shard - work.owned_share(stage)) * statistics.whole_matrices.state_bytes
    state += shard * statistics.ema_bytes
    offloaded = state + 2 * masters if offloads else 0  # with the masters' gradients
    lasting = {
        "weights": value * stage.parameters / (work.zero_ranks if zero == 3 else 1),
        "optimizer": offloaded * on_cpu if offloads else masters + state,
    }
    if work.layout.zero_optimization.offloads_parameters and not on_cpu:
        offloaded, lasting["weights"] = offloaded + lasting["weights"], 0

    gradients = _gradients(work, stage, shard)
    kept, working = _activations(work, stage)
    waiting = kept * (_in_flight(work, stage) - 1)
    matrix = value * work.vocabulary_parameters * statistics.whole.layers[0].weight.requires_grad
    is_first, is_last = stage.number == 0, stage.number == work.layout.pipe_size - 1
    # The head's gradient waits for the embedding's if the two are one matrix.
    pending = matrix * (is_first and is_last and not work.args.model.no_weight_tying)
    gathered = 0.0
    if zero == 3:
        ahead = work.zero.get("stage3_prefetch_bucket_size", 5e7) + stage.largest_block
        gathered = value * min(stage.parameters, work.kept_gathered(stage) + ahead)
    # Where gradients are added to earlier ones, each first exists by itself.
    is_added = gradients.earlier > 0 or zero > 1
    fresh = is_added * (pending + value * stage.largest_block * stage.trained / stage.parameters / 2)

    moments = {
        "the loss": (gradients.earlier, waiting + kept, gathered + is_last * _loss_bytes(work)),
        "the start of the backward pass": (
            gradients.earlier or is_last * matrix,
            waiting + kept + working,
            gathered + gradients.bucket * (zero > 1) + fresh,
        ),
        "the end of the backward pass": (
            gradients.complete,
            waiting + working,
            gradients.bucket * (zero > 1) + pending + is_first * is_added * matrix,
        ),
        "the gradients' reduction": (gradients.complete, 0, gradients.bucket + (zero == 1) * value * shard),
        "the optimizer's step": (
            gradients.reduced,
            0,
            max(0 if offloads else gradients.flattened, _round_bytes(work, stage)),
        ),
    }
    by_kind = [lasting | dict(zip(_PASSING, figures, strict=True)) for figures in moments.values()]
    if on_cpu:
        _add_overheads_of_a_cpu(work, stage, by_kind)
    return [
        Memory({kind: int(size) for kind, size in kinds.items()}, stage.number, moment, 0 if on_cpu else int(offloaded))
        for moment, kinds in zip(moments, by_kind, strict=True)
    ]


def _round_bytes(work: Workload, stage: PipelineStage) -> float:
    """The buffers of an optimizer that works on whole matrices. At ZeRO stage 0, all ranks get each new weight."""
    matrices, copies = work.statistics.whole_matrices, work.zero_shard(stage) / max(1, work.owned_share(stage))
    elements = max(matrices.largest, min(ROUND_ELEMENTS, matrices.share * work.owned_share(stage)))
    return elements * max(ROUND_BYTES_PER_ELEMENT, 8 * copies)


def _in_flight(work: Workload, stage: PipelineStage) -> int:
    """The most micro-batches that wait on this stage for their backward pass."""
    return min(work.sizes.accumulation, work.layout.pipe_size - stage.number)


def _add_overheads_of_a_cpu(work: Workload, stage: PipelineStage, moments: list[dict[str, float]]) -> None:
    """There the peak is of resident memory. Small tensors lie in a heap that has holes, and that never shrinks."""
    limit = largest_reused_bytes(work.args)

    def small(sizes: list[float]) -> float:
        return sum(size for size in sizes if size < limit)

    def small_share(sizes: list[float]) -> float:
        return small(sizes) / sum(sizes)

    costs = [work.statistics.block_cost(depth, work.layout) for depth in stage.depths]
    of_activations = small_share([work.rows * size for cost in costs for size in cost.allocations])
    specs, value, zero = work.statistics.whole.specs.values(), work.value_bytes, work.zero["stage"]
    of_gradients = small_share([value * spec.sharding.numel / work.layout.tensor_size for spec in specs]) * (zero < 2)
    in_heap = [of_activations * kinds["activations"] + of_gradients * kinds["gradients"] for kinds in moments]
    in_heap[-1] *= zero == 0  # by the optimizer's step, ZeRO has moved the gradients into one large buffer
    freed = _in_flight(work, stage) * small([work.rows * size for cost in costs for size in cost.discarded])
    if work.stream_bytes < limit:  # gloo copies what ranks exchange
        freed += work.rows * sum(cost.sent + cost.exchanged for cost in costs)
    if zero == 3:  # each pass gathers the weights, and gloo copies them once more
        freed += 4 * small([value * stage.largest_block] * len(stage.depths))
    heap = (1 + HEAP_HOLES) * max(in_heap) + UNREUSED * freed
    for kinds, used in zip(moments, in_heap, strict=True):
        kinds |= {"allocator": heap - used, "process": CPU_PROCESS_BYTES}


class _Gradients(NamedTuple):
    earlier: float
    """What the micro-batches before the last have left."""
    complete: float
    reduced: float
    bucket: float
    flattened: float
    """The copies from which DeepSpeed makes the master weights' gradient."""


def _gradients(work: Workload, stage: PipelineStage, shard: float) -> _Gradients:
    value, master, zero = work.value_bytes, work.statistics.master_bytes, work.zero["stage"]
    accumulates, whole, own = work.sizes.accumulation > 1, value * stage.trained, value * shard
    in_fp32 = value < 4 and work.args.precision.data_types.grad_accum_dtype == "fp32"
    if zero == 0:
        bucket = value * min(stage.trained, _DEEPSPEED_BUCKET) * (work.zero_ranks > 1)
        return _Gradients(whole * accumulates, whole, whole, bucket, 0)

    bucket = value * work.zero.get("reduce_bucket_size", _DEEPSPEED_BUCKET) * (1 + work.zero.get("overlap_comm", 0))
    if zero == 1 and in_fp32 and work.statistics.dtype == torch.bfloat16:  # DeepSpeed keeps these undivided
        wide = 4 * stage.trained
        return _Gradients(wide + whole * accumulates, wide + whole, wide, 4 * min(stage.trained, _DEEPSPEED_BUCKET), 0)
    summed = 4 * shard if in_fp32 else own
    flattened = 0 if in_fp32 else own + (master > value) * master * shard
    if zero == 1:
        return _Gradients(whole * accumulates, whole, summed, bucket, flattened)
    if zero == 2:  # each micro-batch's share is collected apart, and then added
        complete = summed + own * (accumulates and not in_fp32)
        return _Gradients(complete, complete, summed, bucket, flattened)
    sub_group = min(shard, work.zero.get("sub_group_size", 1e9))
    return _Gradients(summed, summed, summed, bucket, bucket + (value + (master > value) * master) * sub_group)


def _activations(work: Workload, stage: PipelineStage) -> tuple[float, float]:
    """What a micro-batch keeps for the backward pass, and the most that a block needs beyond that."""
    layout, micro = work.layout, work.rows
    counts = work.kinds_of_blocks(stage)
    costs = {depth: work.statistics.block_cost(depth, layout) for depth in counts}
    kept = micro * sum(count * costs[depth].kept for depth, count in counts.items()) + work.stream_bytes
    working = micro * max(cost.peak - cost.kept for cost in costs.values())
    if layout.checkpoint_activations:
        blocks = len(stage.depths)
        inputs = len(stage.depths[:: layout.checkpoint_num_layers])
        is_divided = layout.partition_activations and not layout.sequence_parallel
        kept -= work.stream_bytes * (blocks - inputs / (layout.tensor_size if is_divided else 1))
        if (together := min(blocks, layout.checkpoint_num_layers)) > 1:
            plain = layout.model_copy(update={"checkpoint_activations": False, "checkpoint_selectively": False})
            rebuilt = (work.statistics.block_cost(depth, plain).kept - costs[depth].kept for depth in counts)
            working += (together - 1) * (micro * max(rebuilt) + work.stream_bytes)
    return kept, working


def _loss_bytes(work: Workload) -> float:
    """The fused loss holds a chunk of logits, and the head's gradient in fp32, which the backward pass rescales."""
    value, device = work.value_bytes, work.statistics.device.type
    matrix = work.vocabulary_parameters * work.statistics.whole.layers[-1].weight.requires_grad
    heads = work.args.model.mtp_heads
    # Those of multi-token prediction keep a second gradient of the matrix, and each the activations of its MLP.
    future = heads and 4 * matrix + heads * work.whole_stream_bytes * (3 + 2 * EXPANSION / work.layout.tensor_size)
    logits = value * min(max(1, heads) * work.tokens * work.vocabulary_rows, LOGITS_PER_CHUNK[device])
    narrow = matrix * value * (value < 4)
    rescaled = 4 * matrix * (device != "cpu" or work.sizes.accumulation > 1)
    return 2 * work.whole_stream_bytes + 4 * matrix + narrow + max(logits, rescaled) + future
