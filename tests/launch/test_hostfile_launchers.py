"""pdsh and Open MPI, through a real sshd."""

import signal

import psutil
import pytest

from tests.launch.jobs import FOR_EVER, SHELL_TRAP, STAND_IN, Workspace
from tests.launch.services import require, ssh_server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ssh(tmp_path_factory):
    require("sshd", "ssh", "ssh-keygen")
    with ssh_server(tmp_path_factory.mktemp("ssh")) as server:
        yield server


@pytest.fixture
def workspace(tmp_path, ssh):
    workspace = Workspace(tmp_path / "a $(touch pwned) %h folder")
    workspace.environment |= {"PDSH_SSH_ARGS_APPEND": f"-F {ssh.config}", "WANDB_API_KEY": "a-private-key"}
    (workspace.folder / "hosts").write_text("127.0.0.2 slots=2\n127.0.0.3 slots=1\n")
    yield workspace
    workspace.clean_up()


def configure(workspace, **keys):
    variables = {"PROBE": SHELL_TRAP, "PYTHONPROBE": SHELL_TRAP}  # the second goes by way of the remote shell
    workspace.configure(**{"hostfile": "hosts", "env": variables, "train_iters": FOR_EVER} | keys)


def assert_values_arrived_as_text(workspace, rank):
    seen = workspace.seen_by(rank)[0]
    assert seen["folder"] == str(workspace.folder)
    assert seen["environment"]["PROBE"] == seen["environment"]["PYTHONPROBE"] == SHELL_TRAP
    assert seen["environment"]["WANDB_API_KEY"] == "a-private-key"
    assert not any("a-private-key" in " ".join(process.cmdline()) for process in workspace.processes())
    assert not list(workspace.folder.rglob("pwned"))


def test_pdsh_runs_the_selected_slots_and_passes_on_a_signal(ssh, workspace):
    require("pdsh")
    configure(workspace, exclude="127.0.0.2:0", master_addr="127.0.0.9", master_port=23456, plugin_key=1)
    (workspace.folder / ".deepspeed_env").write_text("PROBE_FILE='two words'\n")
    launcher = workspace.start(*ssh.prefix, *STAND_IN, "run.yml", *workspace.plugin(), NCCL_PROBE="from the shell")
    workspace.wait_for_ranks(2)

    assert_values_arrived_as_text(workspace, 1)
    expected = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.9", "MASTER_PORT": "23456"}
    expected |= {"PROBE_FILE": "two words", "NCCL_PROBE": "from the shell"}
    assert expected.items() <= workspace.seen_by(1)[0]["environment"].items()
    launcher.send_signal(signal.SIGUSR1)
    assert workspace.finish() == 0
    assert workspace.outcome(0) == workspace.outcome(1)
    assert workspace.outcome(0)[1] == "SIGUSR1"
    assert workspace.output == ""


@pytest.mark.wide
def test_killing_the_launcher_ends_ranks_behind_ssh(ssh, workspace):
    require("pdsh")
    configure(workspace, num_nodes=1, num_gpus=1, force_multi=True)
    launcher = workspace.start(*ssh.prefix, *STAND_IN, "run.yml")
    workspace.wait_for_ranks(1)
    assert any(process.name().startswith("pdsh") for process in workspace.processes())
    launcher.kill()
    assert workspace.finish() == -signal.SIGKILL


@pytest.mark.parametrize(
    ("no_ssh_check", "code", "message"),
    [(False, 2, "ssh cannot reach 127.0.0.4"), (True, 1, "pdsh to 127.0.0.4 exited with code 255")],
)
@pytest.mark.wide
def test_host_that_is_down(ssh, workspace, no_ssh_check, code, message):
    require("pdsh")
    configure(workspace, no_ssh_check=no_ssh_check)
    (workspace.folder / "hosts").write_text("127.0.0.4 slots=1\n127.0.0.2 slots=1\n")
    assert workspace.run(*ssh.prefix, *STAND_IN, "run.yml") == code
    assert message in workspace.output
    assert "Traceback" not in workspace.output


@pytest.mark.wide
def test_openmpi_runs_the_ranks_and_shows_a_failure_once(ssh, workspace):
    require("mpirun")
    options = ["--allow-run-as-root", "--mca", "plm_rsh_agent", f"ssh -F {ssh.config}"]
    options += ["--mca", "oob_tcp_if_include", "lo"]
    configure(workspace, deepspeed_mpi=True, launcher_args=options, num_gpus=1, master_addr="127.0.0.1")
    (workspace.folder / "hosts").write_text("first slots=2\nsecond slots=1\n")  # it would not use ssh for 127.x
    workspace.start(*ssh.prefix, *STAND_IN, "run.yml")
    workspace.wait_for_ranks(2)

    assert_values_arrived_as_text(workspace, 1)
    environment = workspace.seen_by(1)[0]["environment"]
    assert [environment[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == ["1", "0", "2"]
    rank = psutil.Process(workspace.seen_by(1)[0]["pids"][0])
    assert rank.parent().name() == "orted"
    rank.kill()
    assert workspace.finish(seconds=30) == 1
    assert workspace.output.count("error: rank 1") == 1
    assert "Traceback" not in workspace.output
