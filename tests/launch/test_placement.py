"""Where ranks would run, and what is refused before any process starts."""

import os
import shutil
import socket
from types import SimpleNamespace

import psutil
import pytest

from megatron_lite.config import load_config
from megatron_lite.config.launch import LaunchConfig
from megatron_lite.launch import environment, launch, rules
from megatron_lite.launch.identity import IDENTITY_VARIABLES, Identity, given_identity
from megatron_lite.launch.inert import inert_launch_keys
from megatron_lite.launch.start import choice, slurm
from megatron_lite.launch.start.choice import choose_placement
from megatron_lite.launch.start.hostfile import read_hostfile, select_slots
from megatron_lite.launch.start.slurm_gpus import count_in_gres
from megatron_lite.utils.errors import ConfigError, UserError
from megatron_lite.utils.notices import forget_notices, notices_so_far
from tests.launch.jobs import TINY_RUN

HOSTS = {"a": [0, 1, 2, 3], "b": [0, 1], "c": [0, 1]}
SLURM_JOB = {
    "SLURM_JOB_ID": "15007",
    "SLURM_JOB_NODELIST": "127.0.0.[1-3]",
    "SLURM_JOB_CPUS_PER_NODE": "32(x3)",
    "SLURM_TASKS_PER_NODE": "1(x3)",
    "SLURM_NTASKS": "3",
}


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch, tmp_path):
    """No job, no GPU, and an empty folder for PATH, into which a test puts the programs that it wants found."""
    kept = ("SLURM", "MASTER_", "DLTS_", "CUDA_", *IDENTITY_VARIABLES)
    monkeypatch.setattr(os, "environ", {name: v for name, v in os.environ.items() if not name.startswith(kept)})
    os.environ.update(PATH=str(tmp_path), HOME=str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(choice, "count_gpus", lambda config: 0)
    forget_notices()


@pytest.fixture
def in_slurm_job(tmp_path):
    (tmp_path / "srun").symlink_to(shutil.which("true", path=os.defpath))
    os.environ.update(SLURM_JOB)


def commands(nproc=None, **keys):
    return choose_placement(LaunchConfig(**keys), nproc).commands({})


@pytest.mark.parametrize(
    "content",
    [
        b"a slots=4\nb slots=2\nc slots=2\n",
        b"\xef\xbb\xbf# rack 1\r\na slots=4  # new\r\n\r\n\tb\tslots = 2\r\nc SLOTS=2",
        "a slots=4\nb\u00a0slots=2\nc slots=2\n".encode("utf-16"),
    ],
)
def test_hostfile_as_people_save_it(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    assert read_hostfile(tmp_path / "hosts") == HOSTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a slots=1\nb\n", "line 2: write HOST slots=N"),
        (b"a slots=0\n", "line 1: .* at least 1"),
        (b"a slots=1\na slots=2\n", "line 2: a is listed twice"),
        (b"-oProxyCommand=x slots=1\n", "line 1"),
        (b"a;b slots=1\n", "line 1"),
        (b"# nothing\n", "lists no host"),
        (b"\xff slots=1\n", "UTF-8"),
    ],
)
def test_bad_hostfile(tmp_path, content, message):
    (tmp_path / "hosts").write_bytes(content)
    with pytest.raises(ConfigError, match=f"hosts.*{message}"):
        read_hostfile(tmp_path / "hosts")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"num_nodes": -1}, HOSTS),
        ({"include": "c@a:3,1"}, {"a": [1, 3], "c": [0, 1]}),
        ({"exclude": "b@a:0,2"}, {"a": [1, 3], "c": [0, 1]}),
        ({"num_nodes": 2, "num_gpus": 1}, {"a": [0], "b": [0]}),
    ],
)
def test_selection(keys, expected):
    assert list(select_slots(LaunchConfig(**keys), HOSTS).items()) == list(expected.items())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"include": "d"}, "include names d"),
        ({"exclude": "b:2"}, "slot 2 of b"),
        ({"exclude": "a@b@c"}, "leaves no slot"),
        ({"num_nodes": 4}, "num_nodes is 4"),
        ({"num_gpus": 3}, "b has only 2"),
    ],
)
def test_impossible_selection(keys, message):
    with pytest.raises(ConfigError, match=message):
        select_slots(LaunchConfig(**keys), HOSTS)


def test_one_rank_for_each_gpu_else_one(monkeypatch):
    assert len(commands()) == 1
    assert len(commands(num_gpus=3)) == 3
    monkeypatch.setattr(choice, "count_gpus", lambda config: 4)
    assert len(commands()) == 4
    os.environ["CUDA_VISIBLE_DEVICES"] = "4,5,6,7"
    assert [each.variables["CUDA_VISIBLE_DEVICES"] for each in commands(include="localhost:1,3")] == ["5,7"] * 2


def test_hostfile_of_one_host_runs_here_unless_forced(tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.2 slots=2\n")
    os.environ["DLTS_HOSTFILE"] = "hosts"
    assert [each.name for each in commands()] == ["rank 0", "rank 1"]
    with pytest.raises(UserError, match="needs pdsh"):
        commands(force_multi=True)
    with pytest.raises(UserError, match="needs mpirun"):
        commands(force_multi=True, launcher="openmpi")


def test_slurm_config_on_a_machine_without_slurm_runs_here():
    assert [each.name for each in commands(launcher="slurm")] == ["rank 0"]
    assert "which this machine does not have" in notices_so_far()[0]


def test_nproc_runs_here_even_in_a_slurm_job(in_slurm_job):
    assert [each.name for each in commands(nproc=2, launcher="slurm")] == ["rank 0", "rank 1"]


def test_slurm_job_with_a_task_per_node_gets_a_rank_per_gpu(in_slurm_job, monkeypatch):
    monkeypatch.setattr(choice, "count_gpus", lambda config: 8)
    (srun,) = commands(account="lab", comment="two words")
    expected = {"--ntasks=24", "--ntasks-per-node=8", "--cpus-per-task=4", "--account=lab", "--comment=two words"}
    assert expected <= set(srun.arguments)
    assert srun.variables == {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "15007"}

    os.environ["MASTER_PORT"] = "1234"
    (srun,) = commands(num_nodes=2, num_gpus=2, master_port=4321, master_addr="head")
    assert {"--ntasks=4", "--nodelist=127.0.0.1,127.0.0.2", "--cpus-per-task=16"} <= set(srun.arguments)
    assert srun.variables == {"MASTER_ADDR": "head", "MASTER_PORT": "1234"}


def test_slurm_job_seen_from_a_login_node(in_slurm_job):
    os.environ["SLURM_GPUS_PER_NODE"] = "a100:4"
    (srun,) = commands(exclude="127.0.0.1")
    assert {"--ntasks=8", "--nodelist=127.0.0.2,127.0.0.3"} <= set(srun.arguments)
    assert srun.variables["MASTER_ADDR"] == "127.0.0.2"
    with pytest.raises(ConfigError, match="whole nodes"):
        commands(include="127.0.0.1:0")


def test_gpus_that_were_asked_for_by_task_are_shared_by_node(in_slurm_job):
    os.environ["SLURM_GPUS_PER_TASK"] = "a100:4"
    (srun,) = commands()
    assert {"--ntasks=12", "--gpus-per-node=4", "--unset=SLURM_GPUS_PER_TASK"} <= set(srun.arguments)


def test_typed_gpus_are_counted():
    texts = ("gpu:4(IDX:0-3)", "gpu:a100:2(IDX:0,3),gpu:1g.5gb:1(IDX:2),nvme:7", "gpu:2080:3(IDX:0-2)", "shard:2", "")
    assert list(map(count_in_gres, texts)) == [4, 3, 3, 0, 0]


def test_steps_of_one_job_meet_at_different_ports(in_slurm_job):
    ports = set()
    for step in "01":
        os.environ.update(SLURM_STEP_ID=step, SLURM_STEP_TASKS_PER_NODE="2")
        ports.add(slurm.meeting_point(LaunchConfig(), ["node"])["MASTER_PORT"])
    assert len(ports) == 2


def test_keys_that_the_way_of_starting_leaves_without_effect(in_slurm_job):
    keys = {"launcher": "slurm", "hostfile": "hosts", "num_gpus": 2, "max_restarts": 1, "account": "lab"}
    config = LaunchConfig(**keys, force_multi=False, master_port=4000, env={"LD_PRELOAD": "a.so", "NCCL_DEBUG": "WARN"})
    assert set(inert_launch_keys(config, "external")) == {*keys, "env.LD_PRELOAD"}
    assert set(inert_launch_keys(config, "nproc")) == set(keys) - {"max_restarts"}
    os.environ["MASTER_PORT"] = "5000"
    assert inert_launch_keys(config, choose_placement(config, None).starter) == {
        "hostfile": "the ranks come from the SLURM job",
        "master_port": "$MASTER_PORT wins",
    }


def test_slurm_does_not_take_a_task_per_cpu_for_a_wish(in_slurm_job):
    del os.environ["SLURM_NTASKS"]
    os.environ["SLURM_TASKS_PER_NODE"] = "32(x3)"
    assert "--ntasks=3" in commands()[0].arguments


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("a[08-10,12],b", ["a08", "a09", "a10", "a12", "b"]),
        ("r[1-2]n[9-10]-ib", ["r1n9-ib", "r1n10-ib", "r2n9-ib", "r2n10-ib"]),
    ],
)
def test_slurm_host_lists(text, hosts):
    assert slurm.expand_hosts(text) == hosts


def test_identity_of_a_slurm_task():
    os.environ.update(SLURM_JOB, SLURM_PROCID="5", SLURM_LOCALID="1", SLURM_NODEID="2")
    assert given_identity() is None  # the batch script has these too
    os.environ.update(SLURM_STEP_ID="0", SLURM_STEP_TASKS_PER_NODE="2(x2),3")
    assert given_identity() == Identity(rank=5, world_size=7, local_rank=1, local_world_size=3)
    os.environ["SLURM_PTY_PORT"] = "4000"
    assert given_identity() is None
    os.environ.update(RANK="3", WORLD_SIZE="4", LOCAL_RANK="1", LOCAL_WORLD_SIZE="2")
    assert given_identity() == Identity(3, 4, 1, 2)


def test_identity_without_local_numbers():
    os.environ.update(RANK="2", WORLD_SIZE="4", MASTER_ADDR="localhost")
    assert given_identity() == Identity(2, 4, 2, 4)
    os.environ["MASTER_ADDR"] = "head"
    assert given_identity() == Identity(2, 4, 0, 1)


@pytest.mark.parametrize(("rank", "message"), [("x", "RANK must be a whole number"), ("2", "no possible rank")])
def test_impossible_identity(rank, message):
    os.environ.update(RANK=rank, WORLD_SIZE="2")
    with pytest.raises(UserError, match=message):
        given_identity()


@pytest.mark.parametrize(("ranks", "quota", "threads"), [(1, "max 100", 16), (4, "max 100", 4), (2, "550 100", 3)])
def test_ranks_share_the_cores(monkeypatch, tmp_path, ranks, quota, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    monkeypatch.setattr(environment, "_CPU_QUOTA", tmp_path / "cpu.max")
    (tmp_path / "cpu.max").write_text(quota)
    for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"):
        os.environ.pop(name, None)
    environment.prepare_environment(Identity(0, ranks, 0, ranks), {})
    assert os.environ["OMP_NUM_THREADS"] == os.environ["NUMBA_NUM_THREADS"] == str(threads)


@pytest.mark.parametrize(
    ("nccl", "gloo", "expected"),
    [
        ("ib", None, "ib1"),
        ("=eth0,ib1", None, "eth0"),
        ("^docker,eth", None, "ib1"),
        ("^=docker0,eth", None, "eth0"),
        ("ib", "eth0", "eth0"),
        ("=ib", None, None),
    ],
)
def test_gloo_takes_the_interface_that_nccl_is_given(monkeypatch, nccl, gloo, expected):
    addresses = {"lo": "127.0.0.1", "docker0": "192.0.2.1", "eth0": "192.0.2.2", "ib0": "192.0.2.3", "ib1": "192.0.2.4"}
    found = {name: [SimpleNamespace(family=socket.AF_INET, address=each)] for name, each in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {name: SimpleNamespace(isup=name != "ib0") for name in found})
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    variables = {"NCCL_SOCKET_IFNAME": nccl, "MASTER_ADDR": "head"} | ({"GLOO_SOCKET_IFNAME": gloo} if gloo else {})
    environment.prepare_environment(Identity(0, 2, 0, 1), variables)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected
    assert any("matches no network interface" in each for each in notices_so_far()) == (expected is None)


@pytest.mark.parametrize(
    ("keys", "nproc", "message"),
    [
        ({"global_num_gpus": 8}, 2, "global_num_gpus is 8, but this job has 2"),
        ({"max_restarts": 1}, 1, "save is not set"),
        ({"model_parallel_size": 2}, 3, "model_parallel_size"),
        ({"data_path": None}, None, "demo corpus"),
        ({}, 0, "at least 1"),
    ],
)
def test_refused_before_any_process_starts(in_slurm_job, keys, nproc, message):
    with pytest.raises(UserError, match=message):
        launch(lambda: load_config([], TINY_RUN | keys), nproc, "megatron_lite.training:train")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env": {"WANDB_API_KEY": "sesame-sesame"}}, "looks like a credential"),
        ({"env": {"RANK": 1}}, "the launcher sets RANK"),
        ({"env": {"A;B": 1}}, "cannot be set"),
        ({"include": "a b"}, "node1@node2"),
        ({"master_addr": "a;b"}, "host name"),
        ({"include": "a", "num_gpus": 2}, "not both"),
        ({"launcher": "pdsh", "deepspeed_slurm": True}, "means launcher: slurm"),
    ],
)
def test_bad_launch_keys(keys, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        load_config([], keys)
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ("mine", None, False)),
        ({"load": "./mine"}, ("mine", None, False)),
        ({"load": "mine", "iteration": 7}, ("mine", 7, True)),
        ({"load": "theirs"}, ("theirs", None, True)),
    ],
)
def test_config_of_a_later_attempt(keys, expected):
    later = rules.resuming(load_config([], {"save": "mine", "no_load_optim": True} | keys)).checkpoint
    assert (later.load, later.iteration, later.no_load_optim) == expected
