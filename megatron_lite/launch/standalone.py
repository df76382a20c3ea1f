"""Ranks that srun, torchrun or mpirun started. With no launcher, rank 0 runs this module to get a supervisor."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing

from megatron_lite.allocator import ask_for_huge_pages
from megatron_lite.config import NeoXArgs
from megatron_lite.config.launch import LaunchConfig
from megatron_lite.launch import network, rules
from megatron_lite.launch.environment import prepare_environment, variables_for_ranks
from megatron_lite.launch.identity import Identity
from megatron_lite.launch.inert import inert_launch_keys
from megatron_lite.launch.rank import reserve_stdout, run_supervised, train_in_group
from megatron_lite.launch.start import slurm
from megatron_lite.launch.supervise.channel import SupervisorAddress
from megatron_lite.launch.supervise.client import StopRequest, SupervisorClient
from megatron_lite.launch.supervise.ending import Ending
from megatron_lite.launch.supervise.signals import STOP_SIGNALS, handling
from megatron_lite.launch.supervise.supervisor import Supervisor
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.inert_keys import add_inert_keys


def run_as_rank(load_config: Callable[[], NeoXArgs], identity: Identity, program: rules.Program) -> int:
    os.environ.update(identity.variables())  # so that only rank 0 shows the config's notices
    stdout = reserve_stdout() if program.is_check else sys.stdout
    loaded: NeoXArgs | UserError
    try:
        loaded = load_config()
    except UserError as error:
        loaded = error  # kept until there is a supervisor, which shows it once however many ranks have met it
    args = loaded if isinstance(loaded, NeoXArgs) else None
    config = args.launch if args else LaunchConfig()
    inert = inert_launch_keys(config, "external")
    os.environ.update(_meeting_point(config, identity))
    prepare_environment(identity, config.env)
    if (torch := sys.modules.get("torch")) and (threads := os.environ["OMP_NUM_THREADS"]).isdecimal():
        torch.set_num_threads(max(1, int(threads)))  # a plugin or the user's script loaded it before that was set
    if args:
        ask_for_huge_pages(args)

    from megatron_lite.launch.process_group import open_store

    store = open_store(identity)
    stop = StopRequest()
    stop.catch_signals()  # not before: nobody could act on a request while the ranks are still looking for each other
    if identity.rank == 0:
        store.set("supervisor", _start_supervisor(args, config, identity, program.is_check))
    client = SupervisorClient(SupervisorAddress.parse(store.get("supervisor").decode()), identity.rank, stop)

    def work() -> Ending:
        if isinstance(loaded, UserError):
            raise loaded
        rules.check_job(loaded, identity.world_size, is_cluster_job=identity.local_world_size < identity.world_size)
        add_inert_keys(inert)
        attempt_args = rules.resuming(loaded) if rules.was_started_before() else loaded
        ending = train_in_group(attempt_args, program, identity, store, client, stop)
        if ending.is_report:
            print(ending.text, file=stdout, flush=True)
        return ending

    run_supervised(client, identity, work)
    return 0


def _meeting_point(config: LaunchConfig, identity: Identity) -> dict[str, str]:
    if slurm.is_task():
        return slurm.meeting_point(config, slurm.expand_hosts(os.environ["SLURM_STEP_NODELIST"]))
    if identity.local_world_size < identity.world_size and not (os.environ.get("MASTER_ADDR") or config.master_addr):
        raise UserError("the ranks are on several machines, so set master_addr or $MASTER_ADDR to rank 0's host")
    return network.meeting_point(config, network.LOOPBACK, network.DEFAULT_PORT)


def _start_supervisor(args: NeoXArgs | None, config: LaunchConfig, identity: Identity, is_check: bool) -> str:
    """Returns its address. In a process group of its own it outlives rank 0, and can say that rank 0 died."""
    on_one_machine = identity.local_world_size == identity.world_size
    settings = {
        "world_size": identity.world_size,
        "address": network.LOOPBACK if on_one_machine else os.environ["MASTER_ADDR"],
        "watchdog_timeout": config.watchdog_timeout,
        "deadline": rules.deadline_of(args) if args else None,
        "may_requeue": args is not None and rules.may_requeue(args),
        "is_check": is_check,
        "scratch": args.logging.log_dir if args and is_check else None,
    }
    supervisor = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, json.dumps(settings)],
        env=os.environ | variables_for_ranks(config, inherited=True)[0],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    )
    assert supervisor.stdout is not None
    return supervisor.stdout.readline().strip()


def main() -> None:
    settings = json.loads(sys.argv[1])
    may_requeue, scratch = settings.pop("may_requeue"), settings.pop("scratch")
    first_rank = os.getppid()
    with closing(Supervisor(job_spec={}, **settings)) as supervisor, handling(STOP_SIGNALS, supervisor.on_signal):
        print(supervisor.address, flush=True)
        ending = supervisor.watch(lambda: None if os.getppid() == first_rank else "rank 0 is gone")
        # These come first, since whatever started the ranks may kill this process as soon as one of them exits.
        ending.show()
        if may_requeue:
            slurm.requeue_if_cut_short(ending)
        rules.remove_scratch(scratch)
        supervisor.dismiss(ending, ending.exit_code)
        rules.remove_scratch(scratch)  # a rank may have been writing until now


if __name__ == "__main__":
    main()
