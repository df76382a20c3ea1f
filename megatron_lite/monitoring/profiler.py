"""PyTorch's profiler, and a record of memory, over the steps that the config chooses."""

import json
import os
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from megatron_lite.monitoring.facts import RunFacts
from megatron_lite.monitoring.log_folder import PROFILE_FOLDER
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.files import unused_path, write_text_atomically
from megatron_lite.utils.notices import notice, say

SNAPSHOT_VERSION = 1


class Profiler:
    """It runs where the data- and context-parallel ranks are 0. The other ranks would show the same."""

    def __init__(self, facts: RunFacts, device: torch.device) -> None:
        config = self._config = facts.args.logging
        is_wanted = config.profile or config.memory_profiling
        layout = facts.args.layout
        dp_rank = dist.get_rank() // layout.tensor_size % (facts.sizes.dp_size * layout.context_size)
        self._steps = range(config.profile_step_start, config.profile_step_stop + 1) if is_wanted else range(0)
        if is_wanted and config.profile_step_start > facts.total_steps:
            notice(f"nothing is profiled, since the run ends before profile_step_start, {config.profile_step_start:,}")
        self._is_chosen, self._on_gpu = dp_rank == 0, device.type == "cuda"
        self._running: profile | None = None
        self._first = self._last = 0
        self._traces = Path(config.log_dir, PROFILE_FOLDER)
        self._snapshots = Path(config.memory_profiling_path or self._traces)
        if config.memory_profiling and config.memory_profiling_path and self._is_chosen:
            try:
                self._snapshots.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ConfigError(
                    f"memory_profiling_path {self._snapshots}: {error.strerror}. Choose another."
                ) from None

    def begin_step(self, step: int) -> None:
        if step not in self._steps:  # after a rollback
            self.finish()
        elif self._running is None and self._is_chosen:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it reports each start and stop on stderr
            activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self._on_gpu]
            self._running = profile(
                activities=activities, profile_memory=self._config.memory_profiling, acc_events=True
            )
            self._running.start()
            self._first = step
            if self._on_gpu and self._config.memory_profiling:
                torch.cuda.memory._record_memory_history()
        self._last = step

    def end_step(self, step: int) -> None:
        if step + 1 not in self._steps:
            self.finish()

    def finish(self) -> None:
        """Write what has been recorded. After a failure too: that is when a memory snapshot is needed most."""
        recorded, self._running = self._running, None
        if recorded is None:
            return
        recorded.stop()
        if self._config.profile:
            recorded.export_chrome_trace(self._path(self._traces, "trace.json.gz"))
        if self._config.memory_profiling and self._on_gpu:
            torch.cuda.memory._dump_snapshot(self._path(self._snapshots, "memory.pickle"))
            torch.cuda.memory._record_memory_history(enabled=None)
        elif self._config.memory_profiling:
            write_text_atomically(
                Path(self._path(self._snapshots, "memory.json")), json.dumps(_host_snapshot(recorded)) + "\n"
            )

    def _path(self, folder: Path, ending: str) -> str:
        folder.mkdir(parents=True, exist_ok=True)
        path = unused_path(folder / f"steps-{self._first}-{self._last}.rank-{dist.get_rank()}.{ending}")
        say(f"writing {path}")
        return str(path)


def _host_snapshot(recorded: Any) -> dict[str, Any]:
    """PyTorch's snapshots are of GPUs only. This one counts the tensors that were made since the first step began."""
    events = recorded.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    seconds = [(moment - changes[0][0]) / 1e9 for moment, _ in changes]
    levels = list(accumulate(size for _, size in changes))
    made = {each.key: each.self_cpu_memory_usage for each in recorded.key_averages() if each.self_cpu_memory_usage > 0}
    return {
        "version": SNAPSHOT_VERSION,
        "peak_bytes": max(levels, default=0),
        "allocated_bytes_by_operator": dict(sorted(made.items(), key=lambda entry: -entry[1])),
        "timeline": {"seconds": seconds, "bytes": levels},
    }
