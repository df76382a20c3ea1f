"""One rank, from its start to its exit. The launcher's placements run this module as a program."""

import faulthandler
import os
import pkgutil
import socket
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, TextIO

from megatron_lite.allocator import ask_for_huge_pages
from megatron_lite.config import NeoXArgs
from megatron_lite.launch.environment import prepare_environment
from megatron_lite.launch.identity import Identity, given_identity
from megatron_lite.launch.rules import Program
from megatron_lite.launch.supervise.channel import ADDRESS_VARIABLE, SupervisorAddress
from megatron_lite.launch.supervise.client import StopRequest, SupervisorClient
from megatron_lite.launch.supervise.ending import Cause, Ending, tell
from megatron_lite.plugins.loading import load_from_parent
from megatron_lite.utils.errors import TrainingError, UserError
from megatron_lite.utils.inert_keys import add_inert_keys
from megatron_lite.utils.machine import out_of_memory_message
from megatron_lite.utils.notices import remember_notices
from megatron_lite.utils.phases import current_phase
from megatron_lite.utils.redaction import redact

if TYPE_CHECKING:
    from torch.distributed import Store


def run_supervised(client: SupervisorClient, identity: Identity, work: Callable[[], Ending]) -> None:
    """Do `work` and tell the supervisor how it went. Returns only if it went well on all ranks."""
    faulthandler.enable()  # a crash in native code leaves at least a stack
    try:
        ending = work()
    except UserError as error:
        ending = Ending(Cause.USER_ERROR, str(error))
    except TrainingError as error:
        ending = Ending(Cause.TRAINING_ERROR, str(error))
    except BaseException as error:
        where = f"rank {identity.rank} ({socket.gethostname()}) failed in phase '{current_phase().name}'"
        stack = out_of_memory_message(error) or redact("".join(traceback.format_exception(error)).rstrip())
        ending = Ending(Cause.CRASH, f"{where}:\n{stack}")
    client.report(ending)

    from megatron_lite.launch.process_group import leave_group

    leave_group()


def train_in_group(
    args: NeoXArgs, program: Program, identity: Identity, store: "Store", client: SupervisorClient, stop: StopRequest
) -> Ending:
    from megatron_lite.launch.process_group import join_group

    device = join_group(args.launch, identity, store)
    function = pkgutil.resolve_name(program.function)
    client.begin_training()
    if program.check_options is not None:
        passed, report = function(args, device, **program.check_options)
        verdict = Ending(Cause.CHECK_PASSED if passed else Cause.CHECK_FAILED, report)
        return verdict if identity.rank == 0 else Ending(Cause.FINISHED)
    outcome = function(args, device, stop)
    return Ending(Cause.FINISHED) if outcome.finished else Ending(Cause.STOPPED, outcome.stopped_by or "")


def reserve_stdout() -> TextIO:
    """Send to stderr whatever libraries such as NCCL print from now on. Returns the real stdout."""
    sys.stdout.flush()
    real = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return real


def main() -> int:
    stop = StopRequest()
    stop.catch_signals()
    identity = given_identity()
    assert identity is not None, "only the launcher runs this module"
    address = SupervisorAddress.parse(os.environ.pop(ADDRESS_VARIABLE))
    try:
        client = SupervisorClient(address, identity.rank, stop)
    except OSError as error:
        tell(f"error: rank {identity.rank} cannot reach the launcher at {address.host}, port {address.port}: {error}")
        return 1

    def work() -> Ending:
        prepare_environment(identity, client.job_spec["variables"])
        remember_notices(client.job_spec["notices"])  # the launcher has shown these; the run record needs them
        load_from_parent(client.job_spec["plugins"])
        add_inert_keys(client.job_spec["inert_keys"])
        args = NeoXArgs.from_json(client.job_spec["config"])
        ask_for_huge_pages(args)
        program = Program(*client.job_spec["program"])
        if program.is_check:
            reserve_stdout().close()  # the launcher prints the report

        from megatron_lite.launch.process_group import open_store

        return train_in_group(args, program, identity, open_store(identity), client, stop)

    run_supervised(client, identity, work)
    return 0


if __name__ == "__main__":
    sys.exit(main())
