"""The launcher: start the ranks, watch them, and start them again after a failure."""

import os
import signal
from collections.abc import Callable

from megatron_lite.allocator import huge_page_variables
from megatron_lite.config import NeoXArgs
from megatron_lite.launch import rules
from megatron_lite.launch.environment import variables_for_ranks
from megatron_lite.launch.identity import given_identity
from megatron_lite.launch.inert import inert_launch_keys
from megatron_lite.launch.start import slurm
from megatron_lite.launch.start.children import Children
from megatron_lite.launch.start.choice import choose_placement, expected_world_size
from megatron_lite.launch.start.placement import Placement, Starter
from megatron_lite.launch.supervise.channel import ADDRESS_VARIABLE
from megatron_lite.launch.supervise.ending import Ending, tell
from megatron_lite.launch.supervise.signals import STOP_SIGNALS, handling
from megatron_lite.launch.supervise.supervisor import Supervisor
from megatron_lite.plugins.loading import for_other_processes
from megatron_lite.utils.inert_keys import take_inert_keys
from megatron_lite.utils.notices import notice, notices_so_far


def launch(load_config: Callable[[], NeoXArgs], nproc: int | None, program: str | rules.Program) -> int:
    """Run `program` on every rank. Returns 0 if it finished or was asked to stop, 2 for a user's mistake, else 1.

    `nproc` ranks run on this machine. With None the config, a hostfile or the SLURM job says where they run, and a
    process that srun, torchrun or mpirun started as a rank becomes that rank. The config is read in here so that many
    ranks report a mistake in it once. One found before any process starts is raised as a UserError; later errors are
    printed.
    """
    program = rules.Program(program) if isinstance(program, str) else program
    identity = given_identity() if nproc is None else None
    if identity is not None and identity.world_size > 1:
        from megatron_lite.launch.standalone import run_as_rank

        return run_as_rank(load_config, identity, program)
    args = load_config()
    is_only_rank = identity is not None and not slurm.is_task()  # a lone SLURM task may fill its node instead
    placement = choose_placement(args.launch, 1 if is_only_rank else nproc)
    starter: Starter = "lone rank" if is_only_rank else "nproc" if nproc else placement.starter
    inert_keys = take_inert_keys() | inert_launch_keys(args.launch, starter)  # the ranks name them, with the others
    rules.check_job(args, placement.world_size, placement.is_cluster_job)
    deadline = rules.deadline_of(args)
    restarts = 0
    while True:
        attempt_args = rules.resuming(args) if restarts or rules.was_started_before() else args
        ending, was_asked_to_stop = _attempt(attempt_args, placement, program, deadline, inert_keys)
        if not ending.is_restartable or was_asked_to_stop or restarts == args.launch.max_restarts:
            return ending.exit_code
        restarts += 1
        tell(f"Restarting from the last checkpoint ({restarts} of {args.launch.max_restarts}).")


def prepare_job(args: NeoXArgs, nproc: int | None = None) -> int:
    """Check a job, give this process its `env`, and return its world size. Works on a login node, outside any job."""
    world_size = nproc or args.launch.global_num_gpus or expected_world_size(args.launch)
    if world_size is None:
        world_size = args.layout.fewest_ranks
        if args.batch.global_batch is None:
            notice(
                f"preparing for a job of {world_size} rank(s). The sample order depends on the global batch, "
                "so give the real number with --nproc"
            )
    rules.check_job(args, world_size, is_cluster_job=False)
    os.environ.update(args.launch.env)
    return world_size


def _attempt(
    args: NeoXArgs, placement: Placement, program: rules.Program, deadline: float | None, inert_keys: dict[str, str]
) -> tuple[Ending, bool]:
    early, late = variables_for_ranks(args.launch, placement.inherits_environment)
    job_spec = {
        "config": args.to_json(),
        "program": program,
        "variables": huge_page_variables(args) | late,
        "notices": notices_so_far(),
        "plugins": for_other_processes(),
        "inert_keys": inert_keys,
    }
    supervisor = Supervisor(
        placement.world_size,
        placement.launcher_address,
        job_spec,
        args.launch.watchdog_timeout,
        deadline,
        program.is_check,
    )
    children = Children()
    with handling((*STOP_SIGNALS, signal.SIGTSTP), supervisor.on_signal):
        try:
            for command in placement.commands(early | {ADDRESS_VARIABLE: str(supervisor.address)}):
                children.start(command)
            ending = supervisor.watch(children.find_dead)
            # The ranks exit with 0, or srun and mpirun would report the failure a second time.
            supervisor.dismiss(ending, exit_code=0, all_have_exited=children.have_exited)
        finally:
            supervisor.close()
            children.end()
            rules.remove_scratch(args.logging.log_dir if program.is_check else None)
        ending.show()
        if rules.may_requeue(args):
            slurm.requeue_if_cut_short(ending)
    if ending.is_report:
        print(ending.text)
    return ending, bool(supervisor.stop_requests)
