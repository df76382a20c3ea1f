"""Scale the estimated times to a speed that was measured: one that the user gives, or an earlier run's."""

import statistics
from dataclasses import replace
from pathlib import Path

import torch

from megatron_lite.config import load_config
from megatron_lite.monitoring.log_folder import read_record
from megatron_lite.monitoring.metrics_file import METRICS_FILE, read_metrics
from megatron_lite.monitoring.record_format import RECORD_FILE
from megatron_lite.monitoring.throughput import flops_per_token
from megatron_lite.planning.hardware import CPU, GIBIBYTE, USUAL_GPU, find_gpu, gpu_like
from megatron_lite.planning.timing import TimeModel
from megatron_lite.planning.workload import ModelStatistics, Workload
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import notice

_LAST_STEPS = 200


def scaled_to_rate(times: TimeModel, work: Workload, tokens_per_sec_per_gpu: float) -> TimeModel:
    seconds = work.step_tokens / (tokens_per_sec_per_gpu * work.world_size)
    return _scaled(times, work, seconds, f"{tokens_per_sec_per_gpu:,g} tokens/s per rank, as given")


def scaled_to_logs(log_dir: Path) -> TimeModel:
    """That run is planned too, and its error carries over. So it may have another model, batch or layout."""
    if (record := read_record(log_dir)) is None or not record.stages or not (log_dir / METRICS_FILE).is_file():
        raise UserError(f"--measured {log_dir}: give the log_dir of a run, with its {RECORD_FILE} and {METRICS_FILE}.")
    # The record's config and hardware are those of the run's last start, whose first step compiles and allocates.
    start = [event.step or 0 for event in record.events if event.event in ("started", "resumed")][-1]
    lines = (line for line in read_metrics(log_dir / METRICS_FILE) if line["step"] > start + 1)
    steps = [line for line in lines if line.get("runtime/iteration_time")][-_LAST_STEPS:]
    if not steps:
        raise UserError(
            f"--measured {log_dir}: the run has logged no step but the slow first one since it last started, "
            f"at step {start}. Let it train a few more."
        )
    hardware = list(record.stages.values())[-1].hardware
    median = statistics.median(line["runtime/iteration_time"] for line in steps)
    if not (name := hardware["gpu"]):
        gpu = CPU
    elif known := gpu_like(name):
        gpu = known
    else:
        notice(f"the {name} is not a known GPU, so its speeds are taken to be in the proportions of the {USUAL_GPU}'s")
        gpu = find_gpu(USUAL_GPU, hardware["gpu_memory_bytes"] / GIBIBYTE)
    args = load_config([], record.config)
    work = Workload.of(ModelStatistics(args, torch.device("cuda" if name else "cpu")), args, hardware["ranks"])
    devices = f"{work.world_size} x {name or 'cpu'}"
    source = f"{log_dir}, whose last {len(steps)} steps took a median of {median:.3g} s on {devices}"
    if args.batch.is_scheduled:  # the plan is of the largest step, which takes longer in proportion to its FLOPs
        flops = work.step_tokens * flops_per_token(work.statistics.whole, work.sizes.seq_length, work.layout).hardware
        median = flops / work.world_size / statistics.median(line["runtime/flops_per_sec_per_gpu"] for line in steps)
    return _scaled(TimeModel(gpu), work, median, source)


def _scaled(times: TimeModel, work: Workload, seconds: float, source: str) -> TimeModel:
    scale = seconds / sum(times.step_time(work))
    factor = f": {scale:.2f} times the estimate" * (times.gpu is not CPU)
    return replace(times, scale=scale, measurement=f"the speed of {source}{factor}")
