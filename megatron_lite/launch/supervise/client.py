"""A rank's side of the connection to the supervisor."""

import faulthandler
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from megatron_lite.launch.supervise.channel import Channel, Message, SupervisorAddress
from megatron_lite.launch.supervise.ending import Cause, Ending
from megatron_lite.launch.supervise.signals import STACKS_SIGNAL, STOP_SIGNALS
from megatron_lite.utils.phases import current_phase, enter_phase

HEARTBEAT_SECONDS = 0.5
_URGENT = ("SIGINT", "SIGTERM")

# A rank that is frozen, or stuck in C with the GIL, cannot read messages. So each has a guard: a shell in its process
# group that reads signal names from the supervisor and sends them on. If the connection closes without FAREWELL,
# because the supervisor dropped it or died, the guard kills the group, which holds whatever the rank has started.
_GUARD = """trap '' TERM INT HUP USR1 USR2
while read -r order; do [ "$order" = FAREWELL ] && exit; kill -s "$order" "$1"; done
kill -s KILL -- "-$1"
"""


class StopRequest:
    """The reasons to stop that have reached this rank. The training loop calls it to get the first."""

    def __init__(self) -> None:
        self._reasons: list[str] = []
        self._was_polled = False

    def __call__(self) -> str | None:
        self._was_polled = True
        return self._reasons[0] if self._reasons else None

    def set(self, reason: str) -> None:
        self._reasons.append(reason)

    def reason_not_to_wait(self) -> str | None:
        """Nobody should wait hours for a data cache after Ctrl-C. Time limits do wait, so each requeue advances."""
        return None if self._was_polled else next((each for each in self._reasons if each in _URGENT), None)

    def catch_signals(self) -> None:
        for each in STOP_SIGNALS:
            signal.signal(each, lambda number, _: self.set(signal.Signals(number).name))
        # Pools end their workers with SIGTERM, which would do nothing if they inherited our handler.
        os.register_at_fork(after_in_child=_die_of_sigterm)


class SupervisorClient:
    def __init__(self, address: SupervisorAddress, rank: int, stop: StopRequest) -> None:
        self._training_has_begun = False
        self._stop = stop
        self._reported = False
        self._released = threading.Event()
        self._guard_channel = _connect(address, rank, role="guard")
        self._guard = _start_guard(self._guard_channel.socket)
        faulthandler.register(STACKS_SIGNAL, file=self._guard_channel.socket.fileno(), all_threads=True)
        self._channel = _connect(address, rank, role="rank")
        os.register_at_fork(after_in_child=self._channel.socket.close)  # or a child would hide this rank's death
        while (welcome := self._channel.next_message()) is None:
            if not self._channel.receive():
                _exit_now(0)  # the job has ended while this rank was starting
        self.job_spec: Message = welcome["job_spec"]
        threading.Thread(target=self._send_heartbeats, name="supervisor client", daemon=True).start()

    def begin_training(self) -> None:
        """End start-up, during which the watchdog has a longer timeout."""
        enter_phase("setting up")
        self._training_has_begun = True
        self._send_phase()

    def report(self, ending: Ending) -> None:
        """Say how this rank ended, and wait for the job's result. Returns only if all ranks ended well.

        Until then a failed rank keeps its connections open, so that its peers have no errors of their own to add.
        """
        enter_phase("leaving")
        self._send_ending(ending)
        self._released.wait()

    def _send_phase(self) -> None:
        phase = current_phase()
        age = time.monotonic() - phase.since
        self._channel.send("phase", **phase._asdict(), age=age, begun=self._training_has_begun)

    def _send_ending(self, ending: Ending) -> None:
        if not self._reported:
            self._reported = True
            self._channel.send("ended", cause=ending.cause, text=ending.text)

    def _send_heartbeats(self) -> None:
        poller = select.poll()
        poller.register(self._channel.socket, select.POLLIN)
        while True:
            while message := self._channel.next_message():
                self._handle(message)
            self._send_phase()
            loop_is_near = self._training_has_begun and current_phase().bounded
            if not loop_is_near and (reason := self._stop.reason_not_to_wait()):
                self._send_ending(Ending(Cause.ABANDONED, reason))
            if poller.poll(HEARTBEAT_SECONDS * 1000) and not self._channel.receive():
                _exit_now(1)

    def _handle(self, message: Message) -> None:
        if message["kind"] == "stop":
            self._stop.set(message["reason"])
        elif message["kind"] == "release":
            self._released.set()
        elif message["kind"] == "exit":
            _exit_now(message["code"])


def _connect(address: SupervisorAddress, rank: int, role: str) -> Channel:
    channel = Channel(socket.create_connection((address.host, address.port), timeout=60))
    channel.socket.settimeout(None)
    channel.send("hello", token=address.token, role=role, rank=rank, host=socket.gethostname(), pid=os.getpid())
    return channel


def _start_guard(orders: socket.socket) -> subprocess.Popen[bytes]:
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    command = ["/bin/sh", "-c", _GUARD, "megatron-lite-guard", str(os.getpid())]
    return subprocess.Popen(command, stdin=orders.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _die_of_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _exit_now(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)
