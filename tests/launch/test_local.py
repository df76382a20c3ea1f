"""Jobs on one machine, with the stand-in for a trainer."""

import os
import signal
import socket
import sys

import psutil
import pytest

from tests.launch.jobs import FOR_EVER, STAND_IN, wait_until
from tests.launch.services import free_ports, private_network

pytestmark = pytest.mark.slow

TWO_RANKS = [*STAND_IN, "run.yml", "--nproc", "2"]
ONE_RANK = [*STAND_IN, "run.yml"]


def listening_addresses(workspace):
    connections = [connection for process in workspace.processes() for connection in process.net_connections()]
    return {tuple(connection.laddr) for connection in connections if connection.status == psutil.CONN_LISTEN}


def test_ranks_are_set_up_and_ctrl_c_stops_them_at_one_step(workspace):
    (port,) = free_ports(1)
    workspace.configure(
        train_iters=FOR_EVER, env={"PROBE": 7}, master_port=port, distributed_backend="nccl", hostfile="absent"
    )
    unset = dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "GLOO_SOCKET_IFNAME"))
    launcher = workspace.start(*TWO_RANKS, **unset, RANK="5", WORLD_SIZE="9")
    workspace.wait_for_ranks(2)

    for rank in range(2):
        (seen,) = workspace.seen_by(rank)
        expected = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "PROBE": 7}
        assert {name: int(seen["environment"][name]) for name in expected} == expected
        assert (seen["device"], seen["backend"]) == ("cpu", "gloo")
        assert seen["threads"] <= max(1, len(os.sched_getaffinity(0)) // 2)
    addresses = listening_addresses(workspace)
    assert ("127.0.0.1", port) in addresses
    assert {host for host, _ in addresses} == {"127.0.0.1"}
    assert not any("torch" in mapping.path for mapping in psutil.Process(launcher.pid).memory_maps())

    def states():
        return {psutil.Process(workspace.seen_by(rank)[0]["pids"][0]).status() for rank in range(2)}

    os.killpg(launcher.pid, signal.SIGTSTP)
    wait_until(lambda: states() == {psutil.Process(launcher.pid).status()} == {"stopped"}, "Ctrl-Z to reach the ranks")
    os.killpg(launcher.pid, signal.SIGCONT)
    os.killpg(launcher.pid, signal.SIGINT)

    assert workspace.finish() == 0
    assert workspace.outcome(0) == workspace.outcome(1)
    assert workspace.outcome(0)[1] == "SIGINT"
    assert workspace.output.count("gloo is used") == 1
    assert "Traceback" not in workspace.output


@pytest.mark.wide
def test_each_kind_of_accident_is_shown_once_and_restarted(workspace):
    workspace.configure(max_restarts=4, save="saved", watchdog_timeout=3, train_iters=12)
    faults = "crash:1:3 kill:0:5 freeze:1:7 hang:0:9 cache:1:11"
    assert workspace.run(*TWO_RANKS, FAULTS=faults, PROBE_TOKEN="hunter2hunter2") == 0

    assert [seen["first_step"] for seen in workspace.seen_by(1)] == [0, 2, 4, 6, 8]
    assert workspace.outcome(1) == [12, None]
    crash, kill, freeze, hang, rest = workspace.output.split("Restarting from the last checkpoint")
    assert [report.count("error:") for report in (crash, kill, freeze, hang, rest)] == [1, 1, 1, 1, 0]
    assert "rank 1" in crash and "'step 3'" in crash and "RuntimeError: planted crash <hidden>" in crash
    assert "rank 0 was ended by signal 9" in kill
    assert workspace.output.count("Traceback") == 1
    assert "job: rank 1" in freeze and "stopped answering" in freeze
    assert "in _suffer" in freeze.partition("Stacks of rank 1")[2].partition("Rank 0 in phase 'step 7'")[0]
    assert "job: rank 0" in hang and "is stuck in phase 'step 9'" in hang and "in _wait_for_ever" in hang


@pytest.mark.wide
def test_restarts_run_out(workspace):
    workspace.configure(max_restarts=1, save="saved")
    assert workspace.run(*ONE_RANK, FAULTS="crash:0:2 crash:0:3") == 1
    assert len(workspace.seen_by(0)) == 2


@pytest.mark.parametrize(("fault", "code"), [("mistake", 2), ("divergence", 1)])
def test_deliberate_error_is_one_line_and_final(workspace, fault, code):
    workspace.configure(max_restarts=3, save="saved")
    assert workspace.run(*TWO_RANKS, FAULTS=f"{fault}:all:2") == code
    assert workspace.output == f"error: planted {fault}\n"


def test_killing_the_launcher_leaves_nothing_even_of_a_frozen_rank(workspace):
    workspace.configure(train_iters=FOR_EVER)
    launcher = workspace.start(*TWO_RANKS)
    workspace.wait_for_ranks(2)
    os.kill(workspace.seen_by(1)[0]["pids"][0], signal.SIGSTOP)
    assert len(workspace.processes()) >= 5  # the launcher, the ranks and their helpers
    launcher.kill()
    assert workspace.finish() == -signal.SIGKILL


def test_sigterm_saves_and_is_not_restarted(workspace):
    workspace.configure(train_iters=FOR_EVER, max_restarts=1, save="saved", hostfile="absent")
    launcher = workspace.start(*ONE_RANK)
    workspace.wait_for_ranks(1)
    launcher.terminate()
    assert workspace.finish() == 0
    assert workspace.outcome(0)[1] == "SIGTERM"
    (seen,) = workspace.seen_by(0)
    assert "hostfile absent does not exist" in seen["notices"][0]
    assert workspace.output.count("does not exist") == 1


def test_second_ctrl_c_leaves_at_once(workspace):
    workspace.configure()
    launcher = workspace.start(*ONE_RANK, FAULTS="hang:0:1")
    workspace.wait_for_ranks(1)
    launcher.send_signal(signal.SIGINT)
    wait_until(lambda: "Press Ctrl-C again" in workspace.output, "the first to be noticed")
    wait_until(lambda: launcher.send_signal(signal.SIGINT) or launcher.poll() is not None, "the end", pause=1)
    assert workspace.finish() == 130


def test_signal_during_start_up_does_not_wait_for_a_step(workspace):
    workspace.configure(train_iters=FOR_EVER)
    launcher = workspace.start(*TWO_RANKS)
    wait_until(psutil.Process(launcher.pid).children, "a rank to exist")
    launcher.terminate()
    assert workspace.finish() == 0
    assert workspace.output == "Stopped by SIGTERM before the first step; there was nothing to save.\n"


def test_wall_time_limit_lets_at_least_one_step_through(workspace):
    workspace.configure(train_iters=FOR_EVER, exit_duration_in_mins=0.001)
    assert workspace.run(*ONE_RANK) == 0
    assert workspace.outcome(0) == [1, "exit_duration_in_mins"]


def test_device_cuda_without_a_gpu(workspace):
    workspace.configure(device="cuda")
    assert workspace.run(*ONE_RANK, "--nproc", "1", CUDA_VISIBLE_DEVICES="") == 2
    assert workspace.output.startswith("error: device is cuda, but torch finds no GPU")


def test_port_in_use(workspace):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        workspace.configure(master_port=squatter.getsockname()[1])
        assert workspace.run(*ONE_RANK) == 2
    assert "Set another master_port" in workspace.output


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.wide), 2])
def test_torchrun_on_one_machine(workspace, ranks):
    (port,) = free_ports(1)
    workspace.configure(save="saved")
    options = ["--nproc-per-node", ranks, "--master-port", port, "--max-restarts", 1]
    with private_network(workspace.folder) as inside:
        torchrun = [*inside, sys.executable, "-m", "torch.distributed.run", *options]
        assert workspace.run(*torchrun, STAND_IN[1], "run.yml", FAULTS="crash:0:3") == 0, workspace.output
    assert [seen["first_step"] for seen in workspace.seen_by(ranks - 1)] == [0, 2]
    assert workspace.outcome(ranks - 1) == [5, None]


@pytest.mark.wide
def test_torchrun_across_two_nodes_shows_a_crash_once(workspace):
    (port,) = free_ports(1)
    workspace.configure(env={"PROBE": "from the config"})
    torchrun = f'"$0" -m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}'
    both = f'for node in 0 1; do ({torchrun} --node-rank $node "$1" run.yml; echo "node ended with $?") & done; wait'
    with private_network(workspace.folder) as inside:
        workspace.run(*inside, "sh", "-c", both, sys.executable, STAND_IN[1], FAULTS="crash:1:4")
    assert workspace.output.count("node ended with 1") == 2
    assert workspace.output.count("RuntimeError: ") == 1
    assert "rank 1" in workspace.output and "'step 4'" in workspace.output
    environment = workspace.seen_by(1)[0]["environment"]
    assert (environment["LOCAL_RANK"], environment["WORLD_SIZE"], environment["PROBE"]) == ("0", "2", "from the config")
