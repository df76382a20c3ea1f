"""The launcher's child processes."""

import os
import signal
import subprocess
import time
from contextlib import suppress

from megatron_lite.launch.identity import IDENTITY_VARIABLES
from megatron_lite.launch.start.placement import Command


class Children:
    def __init__(self) -> None:
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, command: Command) -> None:
        inherited = {name: value for name, value in os.environ.items() if name not in IDENTITY_VARIABLES}
        # In its own group, Ctrl-C does not reach it: srun, pdsh and mpirun would kill the ranks before they have saved.
        self._processes[command.name] = subprocess.Popen(
            command.arguments, env=inherited | command.variables, stdin=subprocess.DEVNULL, process_group=0
        )

    def find_dead(self) -> str | None:
        """Describe a child that has exited, which none should before the supervisor lets the ranks go."""
        for name, process in self._processes.items():
            if (code := process.poll()) is not None:
                if code >= 0:
                    return f"{name} exited with code {code}"
                hint = " (if nobody sent that, the machine ran out of memory)" if -code == signal.SIGKILL else ""
                return f"{name} was ended by signal {-code}, {signal.strsignal(-code)}{hint}"
        return None

    def have_exited(self) -> bool:
        return all(process.poll() is not None for process in self._processes.values())

    def end(self) -> None:
        """SIGTERM comes before SIGKILL so that srun and mpirun can take their remote processes with them."""
        for number, seconds in ((signal.SIGTERM, 2.0), (signal.SIGKILL, 10.0)):
            running = [process for process in self._processes.values() if process.poll() is None]
            for process in running:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
            limit = time.monotonic() + seconds
            for process in running:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0.0, limit - time.monotonic()))
