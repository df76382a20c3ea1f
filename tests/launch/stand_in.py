"""A small program to launch in place of the trainer. Run as a script, it takes the arguments of `train`.

It makes `train_iters` steps of one all-reduce each, and keeps its step in `save/latest`. $FAULTS lists what goes wrong,
as in `crash:1:3` (on rank 1, at step 3); each entry serves one attempt. Every rank appends what it sees to `log_dir`.
"""

import atexit
import gc
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from megatron_lite.utils.errors import DataError, TrainingError
from megatron_lite.utils.notices import notices_so_far
from megatron_lite.utils.phases import enter_phase


def train(args, device, stop_requested):
    import torch
    import torch.distributed as dist

    atexit.register(gc.freeze)  # spares the collections at exit, a sixth of this process's time
    rank, logs = dist.get_rank(), Path(args.logging.log_dir)
    logs.mkdir(parents=True, exist_ok=True)
    record = logs / f"rank{rank}.jsonl"
    attempt = len(record.read_text().splitlines()) if record.exists() else 0
    fault, faulty_rank, faulty_step = [*os.environ.get("FAULTS", "").split(), *["none:0:0"] * 9][attempt].split(":")
    latest = Path(args.checkpoint.load or "nowhere") / "latest"
    step = int(latest.read_text()) if latest.exists() else 0
    helper = subprocess.Popen(["sleep", "600"])  # stands for a data loader or an uploader, which must not be left
    seen = {
        "pids": [os.getpid(), helper.pid],
        "first_step": step,
        "device": str(device),
        "gpu": _gpu_that_would_be_chosen() if os.environ.get("PROBE_GPUS") else None,
        "backend": dist.get_backend(),
        "threads": torch.get_num_threads(),
        "comment": args.launch.comment,
        "notices": notices_so_far(),
        "folder": os.getcwd(),
        "environment": {name: value for name, value in os.environ.items() if name.startswith(_OF_INTEREST)},
    }
    stop_requested()
    with record.open("a") as file:
        print(json.dumps(seen), file=file)

    reason = None
    while step < args.run.train_iters and reason is None:
        step += 1
        enter_phase(f"step {step}")
        if faulty_rank in (str(rank), "all") and step == int(faulty_step):
            _suffer(fault)
        total = torch.tensor([rank + 1.0])
        dist.all_reduce(total)
        assert total.item() == sum(range(1, dist.get_world_size() + 1))
        reasons = [None] * dist.get_world_size()
        dist.all_gather_object(reasons, stop_requested())
        reason = next(filter(None, reasons), None)
        if args.checkpoint.save and rank == 0:
            Path(args.checkpoint.save).mkdir(exist_ok=True)
            (Path(args.checkpoint.save) / "latest").write_text(str(step))
        time.sleep(0.02)
    time.sleep(float(os.environ.get("SAVE_SECONDS", 0)))
    (logs / f"outcome{rank}.json").write_text(json.dumps([step, reason]))
    helper.kill()
    helper.wait()
    return SimpleNamespace(step=step, finished=reason is None, stopped_by=reason)


_OF_INTEREST = ("RANK", "LOCAL_", "WORLD_", "MASTER_", "PROBE", "PYTHONPROBE", "NCCL_", "WANDB_", "NUMBA_", "SLURM_")


@contextmanager
def reporting_visible_gpus():
    """Torch reports the GPUs that CUDA_VISIBLE_DEVICES names, or without it all four."""
    node, names = os.environ.get("SLURMD_NODENAME"), os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    gpus = [SimpleNamespace(uuid=f"{node}:{name}") for name in names.split(",")]
    with patch("torch.cuda.device_count", gpus.__len__), patch("torch.cuda.get_device_properties", gpus.__getitem__):
        yield gpus


def _gpu_that_would_be_chosen():
    import torch.distributed as dist

    from megatron_lite.config.launch import LaunchConfig
    from megatron_lite.launch.identity import given_identity
    from megatron_lite.launch.process_group import choose_device

    with reporting_visible_gpus() as gpus:
        device = choose_device(LaunchConfig(), given_identity(), dist.distributed_c10d._get_default_store())
    return {"visible": len(gpus), "chosen": gpus[device.index].uuid}


def _suffer(fault):
    if fault in ("kill", "freeze"):
        time.sleep(1)  # for a heartbeat to carry the phase
    match fault:
        case "crash":
            raise RuntimeError(f"planted crash {os.environ.get('PROBE_TOKEN', '')}")
        case "mistake":
            raise DataError("planted mistake")
        case "divergence":
            raise TrainingError("planted divergence")
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600)  # the watchdog wakes a rank to get its stacks
        case "hang":
            _wait_for_ever()
        case "cache":
            enter_phase("building a cache", bounded=False)
            time.sleep(4.5)  # longer than the tests' watchdog_timeout


def _wait_for_ever():
    time.sleep(600)


if __name__ == "__main__":
    from megatron_lite.cli import exit_code_of
    from megatron_lite.cli import train as verb
    from megatron_lite.cli.options import config_from
    from megatron_lite.cli.parser import Parser
    from megatron_lite.launch import launch

    parser = Parser()
    verb.add_arguments(parser)
    parser.add_plugin_option()
    arguments = parser.parse_args()
    program = "tests.launch.stand_in:train"
    sys.exit(exit_code_of(lambda: launch(lambda: config_from(arguments), arguments.nproc, program)))
