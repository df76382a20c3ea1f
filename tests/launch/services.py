"""A real two-node SLURM cluster and a real sshd, private to one test run and on loopback."""

import getpass
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.launch.jobs import wait_until

_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def require(*programs):
    if missing := [name for name in programs if shutil.which(name, path=_PATH) is None]:
        _do_without(f"not installed: {', '.join(missing)}")


def _do_without(reason):
    (pytest.fail if os.environ.get("MEGATRON_LITE_REQUIRE_SERVICES") else pytest.skip)(reason)


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def daemon(command, log, **variables):
    with log.open("a") as output:
        environment = os.environ | {"PATH": _PATH} | variables
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()
        process.wait()


@contextmanager
def private_network(folder):
    """Yield a command prefix that runs a program in a network that has only loopback.

    srun and mpirun listen on every interface, whatever they are told, so they are never started outside one.
    """
    unshare = ["unshare", "--net", "--uts", "sh", "-c"]
    # With 127.0.0.1 alone, getaddrinfo takes the machine to have no IPv4.
    set_up = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost"
    probe = subprocess.run(["env", f"PATH={_PATH}", *unshare, set_up], capture_output=True)
    if probe.returncode:
        _do_without("no private network can be made, which takes root, unshare and ip")
    with daemon([*unshare, f"{set_up} && exec sleep infinity"], folder / "network.log") as holder:
        wait_until(lambda: psutil.Process(holder.pid).name() == "sleep", "the private network")
        yield ["nsenter", f"--target={holder.pid}", "--net", "--uts"]


class Slurm:
    def __init__(self, folder, inside):
        self.folder = folder
        self.prefix = [*inside, "env", f"SLURM_CONF={folder / 'slurm.conf'}"]

    def __call__(self, *command, **options):
        result = subprocess.run([*self.prefix, *map(str, command)], capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def submit(self, workspace, *arguments, **variables):
        environment = workspace.environment | variables
        return self("sbatch", "--parsable", "--output=output", *arguments, cwd=workspace.folder, env=environment)

    def job(self, number):
        return dict(re.findall(r"(\S+?)=(\S*)", self("scontrol", "--oneliner", "show", "job", number)))

    def wait_for(self, number, *states):
        """Wait until the job is in one of `states`, or has ended otherwise, and return its record."""
        ends = (*states, "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")
        return wait_until(lambda: (job := self.job(number))["JobState"] in ends and job, lambda: self.job(number))

    def start_again_now(self, number):
        """SLURM holds a requeued job back for two minutes."""
        time.sleep(2)  # slurmd refuses a job that starts in the second in which it revoked the last credential
        self("scontrol", "update", f"JobId={number}", "StartTime=now")

    def cancel_all(self):
        self("scancel", f"--user={getpass.getuser()}")
        wait_until(lambda: not self("squeue", "--noheader"), "an empty queue")


@contextmanager
def slurm_cluster(folder):
    with tempfile.TemporaryDirectory() as spool, _slurm_cluster(folder, spool) as slurm:
        yield slurm


@contextmanager
def _slurm_cluster(folder, spool):
    """Each job step makes a socket in `spool`, whose path may have only 107 bytes."""
    controller, first, second = free_ports(3)
    user = getpass.getuser()
    (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={spool}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
PlugStackConfig={folder}/no-plugins.conf
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
GresTypes=gpu
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=60
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={first} CPUs=2 Gres=gpu:a100:4
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={second} CPUs=2 Gres=gpu:a100:4
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
""")
    for number in range(4):  # to SLURM a GPU is a device file, and it exports CUDA_VISIBLE_DEVICES for these too
        (folder / f"gpu{number}").symlink_to(os.devnull)
    (folder / "gres.conf").write_text(f"Name=gpu Type=a100 File={folder}/gpu[0-3]\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munged = ["munged", "--foreground", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items())]
    log = folder / "daemons.log"
    with ExitStack() as stack:
        slurm = Slurm(folder, stack.enter_context(private_network(folder)))
        stack.enter_context(daemon([*slurm.prefix, *munged], log))
        wait_until((folder / "munge.socket").exists, log.read_text, seconds=30)
        for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "node1"], ["slurmd", "-D", "-N", "node2"]):
            stack.enter_context(daemon([*slurm.prefix, *command], log))
        wait_until(lambda: slurm("sinfo", "-h", "-p", "normal", "-o", "%D %T") == "2 idle", log.read_text, seconds=60)
        yield slurm


class Ssh:
    """With `config`, ssh reaches 127.0.0.2, 127.0.0.3, `first` and `second`. Nothing answers at 127.0.0.4."""

    def __init__(self, config, inside):
        self.config, self.prefix = config, inside


@contextmanager
def ssh_server(folder):
    (port,) = free_ports(1)
    for name in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    (folder / "known_hosts").write_text(f"server {(folder / 'host_key.pub').read_text()}")
    (folder / "sshd_config").write_text(f"""
ListenAddress 127.0.0.2:{port}
ListenAddress 127.0.0.3:{port}
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/user_key.pub
PidFile none
StrictModes no
PasswordAuthentication no
KbdInteractiveAuthentication no
UsePAM yes
""")
    (folder / "ssh_config").write_text(f"""
Port {port}
IdentityFile {folder}/user_key
IdentitiesOnly yes
IdentityAgent none
HostKeyAlias server
UserKnownHostsFile {folder}/known_hosts
Host first second
    HostName 127.0.0.2
""")
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # where a privileged sshd confines its children
    log = folder / "sshd.log"
    sshd = [shutil.which("sshd", path=_PATH), "-D", "-e", "-f", folder / "sshd_config"]
    with private_network(folder) as inside, daemon([*inside, *sshd], log):
        wait_until(lambda: log.read_text().count("Server listening") == 2, log.read_text, seconds=30)
        yield Ssh(folder / "ssh_config", inside)
