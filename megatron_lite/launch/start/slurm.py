"""Reading a SLURM job from the environment, running `srun` in it, and putting it back in the queue."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys

from megatron_lite.config.launch import LaunchConfig
from megatron_lite.launch import network
from megatron_lite.launch.start import slurm_gpus
from megatron_lite.launch.start.placement import RANK_MODULE, Command, Placement
from megatron_lite.launch.supervise.ending import WALL_TIME, Cause, Ending, tell
from megatron_lite.utils.errors import ConfigError, UserError
from megatron_lite.utils.notices import notice

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch, interactive and extern steps have numbers from here on
_REQUEUE_AFTER = ("SIGUSR1", "SIGTERM", WALL_TIME)


def job_id() -> str | None:
    """None also in an ssh session that SLURM has adopted, which knows the job's number and nothing else."""
    return os.environ.get("SLURM_JOB_ID") if "SLURM_JOB_NODELIST" in os.environ else None


def _own_job() -> str:
    """For scontrol. One task of an array has the array's own number, which scontrol takes to mean all of them."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ["SLURM_JOB_ID"]


def is_task() -> bool:
    """Whether srun started this process as a task. The shell of `srun --pty` is a place to launch from instead."""
    step = os.environ.get("SLURM_STEP_ID", "")
    is_step = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    return is_step and "SLURM_STEP_TASKS_PER_NODE" in os.environ and "SLURM_PTY_PORT" not in os.environ


def has_several_tasks_or_nodes() -> bool:
    return job_id() is not None and not is_task() and sum(_tasks_per_node()) > 1


def expand_counts(text: str) -> list[int]:
    """`2(x3),1` is [2, 2, 2, 1]."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]


def expand_hosts(text: str) -> list[str]:
    """`a[08-10,12],b` is a08, a09, a10, a12 and b. Done here because containers seldom have scontrol."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:\[[^\]]*\]|[^,\[])+", text):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_expand_ranges(part) if index % 2 else [part] for index, part in enumerate(parts)]
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _expand_ranges(text: str) -> list[str]:
    bounds = [(item.split("-")[0], item.split("-")[-1]) for item in text.split(",")]
    return [str(number).zfill(len(low)) for low, high in bounds for number in range(int(low), int(high) + 1)]


def meeting_point(config: LaunchConfig, nodes: list[str]) -> dict[str, str]:
    """Jobs, and steps of one job, that share a node get different ports, all below those that the kernel hands out."""
    step = int(os.environ["SLURM_STEP_ID"]) if is_task() else 0
    port = 15000 + (int(os.environ["SLURM_JOB_ID"]) + 1009 * step) % 15000
    return network.meeting_point(config, _address_of(nodes[0]) if len(nodes) > 1 else network.LOOPBACK, port)


def place_in_job(config: LaunchConfig, local_gpus: int) -> Placement:
    if shutil.which("srun") is None:
        raise UserError("this is a SLURM job, but srun is not on PATH. Add it, or pass --nproc to use this node alone")
    if int(os.environ.get("SLURM_HET_SIZE", "1")) > 1:
        notice(
            "only the first component of this heterogeneous job is used. For all: srun --het-group=0,1 python train.py"
        )
    all_nodes = expand_hosts(os.environ["SLURM_JOB_NODELIST"])
    nodes = _select_nodes(config, all_nodes)
    tasks_on = dict(zip(all_nodes, _tasks_per_node(), strict=False))
    cpus = dict(zip(all_nodes, expand_counts(os.environ["SLURM_JOB_CPUS_PER_NODE"]), strict=False))
    tasks = [tasks_on.get(node, 1) for node in nodes]
    gpus = _gpus_on(nodes, tasks)
    counts = _ranks_per_node(config, tasks, gpus.counts, local_gpus)
    cpus_per_task = min(cpus[node] // count for node, count in zip(nodes, counts, strict=True))
    if len(set(counts)) == 1:
        where = [f"--nodelist={','.join(nodes)}", f"--ntasks-per-node={counts[0]}"]
    else:
        of_each_rank = [node for node, count in zip(nodes, counts, strict=True) for _ in range(count)]
        where = [f"--nodelist={','.join(of_each_rank)}", "--distribution=arbitrary"]
    unset = slurm_gpus.variables_to_unset(ranks_are_the_tasks=counts == tasks and "SLURM_NTASKS" in os.environ)
    srun = [
        *(["env", *(f"--unset={name}" for name in unset)] if unset else []),
        "srun",
        *([f"--nodes={len(nodes)}"] if len(set(counts)) == 1 else []),
        f"--ntasks={sum(counts)}",
        *where,
        *slurm_gpus.srun_options(gpus),
        f"--cpus-per-task={cpus_per_task}" if cpus_per_task else "--overcommit",
        "--kill-on-bad-exit=1",
        "--export=ALL",
        *(["--overlap"] if "SLURM_PTY_PORT" in os.environ else []),  # the shell's own step holds the resources
        *accounting_options(config),
        *config.launcher_args,
        *(sys.executable, "-P", "-m", RANK_MODULE),
    ]
    meeting = meeting_point(config, nodes)
    return Placement(
        sum(counts),
        network.address_seen_from([_address_of(node) for node in dict.fromkeys((nodes[-1], nodes[0]))]),
        lambda variables: [Command("srun", srun, variables | meeting)],
        starter="slurm",
        is_cluster_job=len(nodes) > 1,
    )


def _tasks_per_node() -> list[int]:
    return expand_counts(os.environ.get("SLURM_TASKS_PER_NODE", "1"))


def _gpus_on(nodes: list[str], tasks: list[int]) -> slurm_gpus.JobGpus:
    try:
        record = _scontrol("--oneliner", "--details", "show", "job", _own_job())
    except OSError:
        record = ""
    groups = re.findall(r"\sNodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)", record)
    allocated = {node: slurm_gpus.count_in_gres(gres) for hosts, gres in groups for node in expand_hosts(hosts)}
    return slurm_gpus.job_gpus([allocated.get(node, 0) for node in nodes], tasks, record)


def _ranks_per_node(config: LaunchConfig, tasks: list[int], allocated: list[int], local_gpus: int) -> list[int]:
    if config.num_gpus:
        return [config.num_gpus] * len(tasks)
    # Unless a number of tasks was requested, SLURM reports one for each CPU.
    if "SLURM_NTASKS" in os.environ and max(tasks) > 1:
        return tasks
    # What torch sees here counts, unless this is a login node or the nodes differ.
    is_typical = not any(allocated) or ("SLURM_GPUS_ON_NODE" in os.environ and len(set(allocated)) == 1)
    if config.device == "cpu" or (local_gpus and is_typical):
        return [local_gpus or 1] * len(tasks)
    return [count or 1 for count in allocated]


def _select_nodes(config: LaunchConfig, nodes: list[str]) -> list[str]:
    key, selection = ("include", config.include) if config.include else ("exclude", config.exclude)
    named = selection.split("@") if selection else []
    if unknown := [name for name in named if name not in nodes]:
        raise ConfigError(f"{key} names {unknown[0]}; under SLURM give whole nodes of the job: {', '.join(nodes)}")
    if config.num_nodes and config.num_nodes > len(nodes):
        raise ConfigError(f"num_nodes is {config.num_nodes}, but this SLURM job has {len(nodes)}")
    chosen = [node for node in nodes if (node in named) == (key == "include")][: config.num_nodes]
    if not chosen:
        raise ConfigError("exclude leaves no node of this SLURM job")
    return chosen


def accounting_options(config: LaunchConfig) -> list[str]:
    return [f"--{key}={value}" for key, value in (("account", config.account), ("comment", config.comment)) if value]


def refuse_outside_job(config: LaunchConfig) -> UserError:
    sbatch = ["sbatch", "--nodes=1", *accounting_options(config), "--wrap", f"exec {shlex.join(sys.orig_argv)}"]
    return ConfigError(
        "the config asks for SLURM, but this is not a SLURM job. Submit it, adding your partition, GPUs and time:\n"
        f"  {shlex.join(sbatch)}\n"
        "The scripts in tools/ also save and requeue. To run on this machine instead, pass --nproc N"
    )


def requeue_if_cut_short(ending: Ending) -> None:
    """A job that scancel, its time limit or a preemption is already ending is no longer RUNNING: SLURM has decided."""
    if job_id() is None or ending.cause not in (Cause.STOPPED, Cause.ABANDONED) or ending.text not in _REQUEUE_AFTER:
        return
    job = _own_job()
    try:
        state = _scontrol("--oneliner", "show", "job", job)
        if _field(state, "JobState") == "RUNNING" and _field(state, "BatchFlag") != "0":
            tell(f"Putting SLURM job {job} back in the queue.")
            _scontrol("requeue", job)
    except OSError as error:
        tell(f"notice: SLURM job {job} could not be requeued ({error}). Submit it again to go on.")


def _address_of(node: str) -> str:
    """A node's name need not be a host name."""
    try:
        return _field(_scontrol("--oneliner", "show", "node", node), "NodeAddr") or node
    except OSError:
        return node


def _field(record: str, name: str) -> str | None:
    match = re.search(rf"(?:^|\s){name}=(\S+)", record)
    return match[1] if match else None


def _scontrol(*arguments: str) -> str:
    result = subprocess.run(["scontrol", *arguments], capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise OSError((result.stderr or result.stdout).strip())
    return result.stdout
