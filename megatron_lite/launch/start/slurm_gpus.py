"""The GPUs of a SLURM job, in whichever way they were asked for, and how our `srun` line assigns them to ranks."""

import os
import re
from typing import NamedTuple

# srun would apply these to each rank, though ranks may outnumber the job's tasks. Most also hide a rank's GPU from
# the others, which NCCL needs to see. (--gpu-bind=none is no remedy: in SLURM 22.05 it unsets CUDA_VISIBLE_DEVICES,
# and so shows other jobs' GPUs too.)
_REQUESTS_NOT_BY_NODE = (
    *("SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND"),
    *("SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES", "SLURM_CPUS_PER_GPU"),
)
_GPUS_IN_GRES = re.compile(r"(?:^|,)gpu:(?:[^:(,]+:)?([0-9]+)(?=[(,]|$)")


class JobGpus(NamedTuple):
    counts: list[int]
    """On each node that we use. Zeros if there are none, or if SLURM does not say."""
    by_node: bool
    """Whether they were asked for with --gres or --gpus-per-node, which every step inherits as it is."""


def count_in_gres(gres: str) -> int:
    """scontrol writes `gpu:4(IDX:0-3)` or `gpu:a100:2(IDX:0-1),gpu:v100:1(IDX:2),nvme:1`."""
    return sum(map(int, _GPUS_IN_GRES.findall(gres)))


def job_gpus(allocated: list[int], tasks: list[int], job_record: str) -> JobGpus:
    """`allocated` is what scontrol reports. A container has no scontrol, and then the request must tell."""
    if any(allocated):
        return JobGpus(allocated, by_node=bool(re.search(r"\sTresPerNode=\S*gpu", job_record)))
    if per_node := _count_in("SLURM_GPUS_PER_NODE"):
        return JobGpus([per_node] * len(tasks), by_node=True)
    if per_task := gpus_per_task():
        return JobGpus([count * per_task for count in tasks], by_node=False)
    total = _count_in("SLURM_GPUS") if os.environ.get("SLURM_JOB_NUM_NODES") == "1" else 0
    return JobGpus([total] * len(tasks), by_node=False)


def gpus_per_task() -> int:
    return _count_in("SLURM_GPUS_PER_TASK")


def variables_to_unset(ranks_are_the_tasks: bool) -> list[str]:
    """A --gpu-bind is kept for the tasks for which it was written."""
    names = (*_REQUESTS_NOT_BY_NODE, "SLURM_NTASKS_PER_NODE", *(() if ranks_are_the_tasks else ("SLURM_GPU_BIND",)))
    return [name for name in names if name in os.environ]


def srun_options(gpus: JobGpus) -> list[str]:
    """They give the step all of the job's GPUs, also those that came with --exclusive alone."""
    if gpus.by_node or not any(gpus.counts):
        return []
    return [f"--gpus-per-node={gpus.counts[0]}" if len(set(gpus.counts)) == 1 else f"--gpus={sum(gpus.counts)}"]


def _count_in(variable: str) -> int:
    """SLURM writes `8`, `a100:8` or `a100:4,v100:4`."""
    counts = (each.rpartition(":")[2] for each in os.environ.get(variable, "").split(","))
    return sum(int(count) for count in counts if count.isdecimal())
