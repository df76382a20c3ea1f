"""The jobs that time, profile and plan whole training steps."""

import gc
import importlib
import json
import re
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity

from benchmarks.gpu.job import wait_for_turn
from benchmarks.peers import PEERS, PeerTrainer
from benchmarks.settings import Settings
from benchmarks.timing import seconds
from benchmarks.workers import lone_trainer
from megatron_lite.config import NeoXArgs, load_config
from megatron_lite.kernels import usual_dtype
from megatron_lite.model import Build, LanguageModel
from megatron_lite.monitoring.memory import peak_memory_bytes
from megatron_lite.monitoring.record_format import RECORD_FILE
from megatron_lite.monitoring.throughput import device_peak_tflops, flops_per_token, peak_tflops
from megatron_lite.planning import make_plan
from megatron_lite.planning.hardware import GPUS, USUAL_GPU
from megatron_lite.training.engine.deepspeed_patches import import_deepspeed
from megatron_lite.training.trainer import Trainer

Keys = dict[str, Any]

WARM_UP_STEPS, TIMED_STEPS, TOP_KERNELS = 2, 5, 15
PEER_SECONDS = 4
"""A slow peer gets fewer micro-batches and steps, so that timing it takes about this long."""


def fitted(model: str, keys: Keys, machine: Keys) -> tuple[NeoXArgs, Keys]:
    """The config with a micro-batch that fits this GPU, and what `plan` predicts for that."""
    args, card, memory, changed = load_config(model, keys), None, None, {}
    if machine["device"] == "cuda":
        card = next((gpu.name for gpu in GPUS if re.search(rf"\b{gpu.name}\b", machine["name"])), None)
        args, memory = args.with_keys(peak_theoretical_tflops=peak_tflops(machine["name"])), machine["memory_gib"]
    plan_of = partial(make_plan, world_size=1, gpu_name=memory and (card or USUAL_GPU), memory_gib=memory)
    if (plan := plan_of(args))["keys_that_fit"]:
        changed = plan["keys_that_fit"]
        plan = plan_of(args := args.with_keys(**changed))
    return args, {
        "micro_batch": plan["layout"]["micro_batch"],
        "changed_to_fit": changed,
        "fits": plan["fits"],
        "peak_memory_bytes": plan["peak_memory_bytes"],
        "tokens_per_second": card and plan["tokens_per_step"] / plan["time"]["step_seconds"],
    }


def predict(models: dict[str, Keys], machine: Keys) -> Keys:
    return {"models": {model: fitted(model, keys, machine)[1] for model, keys in models.items()}}


def warm_up(model: str, keys: Keys, peer: str | None) -> Keys:
    args = load_config(model, keys | {"log_dir": tempfile.mkdtemp()})
    if peer:
        PeerTrainer(peer, args, torch.device("cuda")).step(args.batch_sizes(1).micro)
    else:
        with lone_trainer(args) as trainer:
            trainer.train_step()
    return {"steps": 1}


def ours(model: str, keys: Keys, machine: Keys) -> Keys:
    with _warm_trainer(model, keys, machine) as (trainer, prediction):
        device, args = trainer.engine.device, trainer.args
        times = [seconds(trainer.train_step, device) for _ in range(TIMED_STEPS)]
        summary = json.loads(Path(args.logging.log_dir, RECORD_FILE).read_text())["summary"]
        figures = _figures(args, device, trainer.job.sizes.micro, trainer.job.sizes.accumulation, times)
    return figures | {"changed_to_fit": prediction["changed_to_fit"], "summary": summary}


def theirs(peer: str, model: str, keys: Keys) -> Keys:
    args = load_config(model, keys)
    device, sizes = torch.device(args.launch.device), args.batch_sizes(1)
    importlib.import_module(PEERS[peer].module)
    wait_for_turn()
    settings = Settings.offered(device)
    settings.tune_memory()
    trainer, micro = PeerTrainer(peer, args, device), sizes.micro
    with settings.applied():
        while True:
            try:
                return _time_peer(trainer, args, micro, sizes.samples // micro)
            except torch.OutOfMemoryError:
                if micro == 1:
                    raise
            print(f"a micro-batch of {micro} does not fit")
            micro //= 2
            trainer.model.zero_grad()
            trainer.optimizer.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


def profile(model: str, keys: Keys, machine: Keys) -> Keys:
    """One step's kernels on a GPU, or its operators on a CPU, by their total time."""
    on_gpu = machine["device"] == "cuda"
    with _warm_trainer(model, keys, machine) as (trainer, _):
        unprofiled = seconds(trainer.train_step, trainer.engine.device)
        with torch.profiler.profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as recorded:
            seconds(trainer.train_step, trainer.engine.device)
    microseconds, calls = Counter[str](), Counter[str]()
    for event in recorded.events() or ():
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU) and not event.is_user_annotation:
            microseconds[event.name] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
            calls[event.name] += 1
    if not microseconds.total():
        return {"problem": "the profiler saw no kernel"}
    top = microseconds.most_common(TOP_KERNELS)
    return {
        "step_seconds": unprofiled,
        "kernel_seconds": microseconds.total() / 1e6,
        "launches": calls.total(),
        "top": [{"name": name, "calls": calls[name], "seconds": spent / 1e6} for name, spent in top],
    }


@contextmanager
def _warm_trainer(model: str, keys: Keys, machine: Keys) -> Iterator[tuple[Trainer, Keys]]:
    args, prediction = fitted(model, keys | {"log_dir": tempfile.mkdtemp()}, machine)
    import_deepspeed(machine["device"])
    wait_for_turn()
    with lone_trainer(args) as trainer:
        for _ in range(WARM_UP_STEPS):
            trainer.train_step()
        yield trainer, prediction


def _time_peer(trainer: PeerTrainer, args: NeoXArgs, micro: int, accumulation: int) -> Keys:
    trainer.step(micro)
    times = [once := seconds(partial(trainer.step, micro), trainer.device)]
    if (accumulation := min(accumulation, int(PEER_SECONDS / once))) > 0:
        steps = min(TIMED_STEPS, int(PEER_SECONDS / once / accumulation) + 1)
        times = [seconds(partial(trainer.step, micro, accumulation), trainer.device) for _ in range(steps)]
    return _figures(args, trainer.device, micro, max(1, accumulation), times)


def _figures(args: NeoXArgs, device: torch.device, micro: int, accumulation: int, times: list[float]) -> Keys:
    length, peak = args.batch_sizes(1).seq_length, device_peak_tflops(device, usual_dtype(device))
    rate = micro * accumulation * length / statistics.median(times)
    flops = flops_per_token(LanguageModel(Build(args.model)), length, args.layout).model
    return {
        "tokens_per_second": rate,
        "mfu": peak and 100 * flops * rate / (peak * 1e12),
        "peak_memory_bytes": peak_memory_bytes(device),
        "micro_batch": micro,
        "accumulation": accumulation,
        "step_seconds": times,
    }
