"""The environment variables of a rank. All of them are set before it loads torch."""

import math
import os
import site
from pathlib import Path

import megatron_lite
from megatron_lite.config.launch import LaunchConfig
from megatron_lite.launch import network
from megatron_lite.launch.identity import Identity
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import notice

_SENT_TO_OTHER_HOSTS = (
    *("NCCL", "PYTHON", "MV2", "UCX", "MLFLOW"),  # as DeepSpeed does
    *("AWS_", "GLOO_", "HF_", "MEGATRON_LITE_", "NUMBA_", "OMP_", "TORCH_", "PYTORCH_", "WANDB_"),
)
READ_AS_PYTHON_STARTS = ("PYTHON", "LD_", "MALLOC_", "GLIBC_")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def variables_for_ranks(config: LaunchConfig, inherited: bool) -> tuple[dict[str, str], dict[str, str]]:
    """Those that must be there when Python starts, and the rest, which need appear on no command line."""
    variables: dict[str, str] = {}
    if not inherited:
        variables |= {name: value for name, value in os.environ.items() if name.startswith(_SENT_TO_OTHER_HOSTS)}
        variables |= read_deepspeed_env()
    variables |= config.env
    home = str(Path(megatron_lite.__file__).parent.parent)
    if home not in (*site.getsitepackages(), site.getusersitepackages()):  # a clone, which may not be installed
        search_path = variables.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, (home, search_path)))
    early = {name: value for name, value in variables.items() if name.startswith(READ_AS_PYTHON_STARTS)}
    return early, {name: value for name, value in variables.items() if name not in early}


def read_deepspeed_env() -> dict[str, str]:
    """The NAME=VALUE lines of `.deepspeed_env`, from the home folder and then the working folder."""
    variables = {}
    for path in (Path.home() / ".deepspeed_env", Path(".deepspeed_env")):
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path.is_file() else []
        for number, line in enumerate(lines, start=1):
            if not line.strip() or line.lstrip().startswith("#"):
                continue
            name, equals, value = (part.strip() for part in line.strip().removeprefix("export ").partition("="))
            if not equals or not (name.isascii() and name.isidentifier()) or "\0" in value:
                raise UserError(f"{path}, line {number}: write NAME=VALUE")
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            variables[name] = value[1:-1] if is_quoted else value
    return variables


def prepare_environment(identity: Identity, variables: dict[str, str]) -> None:
    os.environ.update(variables | identity.variables())
    threads = os.environ.setdefault("OMP_NUM_THREADS", str(_threads_per_rank(identity)))
    os.environ.setdefault("NUMBA_NUM_THREADS", threads.partition(",")[0] or "1")
    if identity.local_world_size == identity.world_size or network.is_loopback(os.environ.get("MASTER_ADDR", "")):
        interface = "lo0" if os.uname().sysname == "Darwin" else "lo"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    elif (pattern := os.environ.get("NCCL_SOCKET_IFNAME")) and "GLOO_SOCKET_IFNAME" not in os.environ:
        # Checkpoints use gloo beside NCCL, and by itself gloo takes whichever address the host's name resolves to.
        if matching := network.interface_matching(pattern):
            os.environ["GLOO_SOCKET_IFNAME"] = matching
        else:
            notice(f"NCCL_SOCKET_IFNAME={pattern} matches no network interface of {os.uname().nodename} that is up")
    # Else a collective that should overlap a matmul queues behind it, since the matmul fills the GPU.
    os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")


def _threads_per_rank(identity: Identity) -> int:
    """Libraries start a thread for each core of the machine, and ranks that all do so spin against each other."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    is_slurm_task = os.environ.get("SLURM_STEP_NUM_TASKS") == str(identity.world_size)
    if is_slurm_task and (own := _count_in("SLURM_CPUS_PER_TASK")):
        return min(cores, own)
    shared = min(filter(None, (cores, _container_quota(), _count_in("SLURM_CPUS_ON_NODE"))))
    return max(1, shared // identity.local_world_size)


def _count_in(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _container_quota() -> int | None:
    try:
        quota, period = _CPU_QUOTA.read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return None
