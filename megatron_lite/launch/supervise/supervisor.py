"""The process that gets every rank's heartbeats, decides how the job has ended, and ends it."""

import os
import resource
import secrets
import selectors
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from megatron_lite.launch import network
from megatron_lite.launch.supervise.channel import Channel, Message, SupervisorAddress
from megatron_lite.launch.supervise.ending import WALL_TIME, Cause, Ending, tell
from megatron_lite.launch.supervise.signals import STACKS_SIGNAL
from megatron_lite.launch.supervise.watchdog import QUIET_SECONDS, Heartbeat, describe_hang, is_hung

_TICK_SECONDS = 0.05
_LONGEST_HELLO = 4096
_TIDY_EXIT_SECONDS = 60
_ECHO_SECONDS = 0.3  # wrappers such as `timeout` pass on a Ctrl-C that the terminal has already given us
# After the first failure, how long to wait for the other ranks' reports. A deliberate error usually hits all of them,
# and rank 0 may still be closing its logs. A crash may be caused by a rank's death that is not yet known here.
_GRACE_SECONDS = {Cause.USER_ERROR: 8.0, Cause.TRAINING_ERROR: 8.0, Cause.CRASH: 1.0, Cause.LOST: 0.2}


@dataclass
class _Rank:
    heartbeat: Heartbeat
    channel: Channel | None = None
    guard: Channel | None = None
    ending: Ending | None = None
    connected: bool = False
    phase_id: float | None = None


class Supervisor:
    def __init__(
        self,
        world_size: int,
        address: str,
        job_spec: Message,
        watchdog_timeout: float,
        deadline: float | None,
        is_check: bool = False,
    ) -> None:
        """`job_spec` is handed to each rank that joins. `deadline`, on time.monotonic(), asks for a stop.

        A check has nothing to save, so any request to stop interrupts it.
        """
        _allow_open_files(2 * world_size + 256)
        self._listener = network.listen(address)
        self.address = SupervisorAddress(secrets.token_hex(16), address, self._listener.getsockname()[1])
        self.stop_requests: dict[str, float] = {}  # when each reason first came
        self._job_spec, self._watchdog_timeout, self._deadline = job_spec, watchdog_timeout, deadline
        self._is_check = is_check
        self._ranks = [_Rank(Heartbeat(rank)) for rank in range(world_size)]
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._owners: dict[Channel, _Rank] = {}
        self._signals: list[str] = []
        self._endings: list[Ending] = []
        self._is_over = False
        self._clock = 0.0
        self._clock_read_at = time.monotonic()

    def on_signal(self, name: str) -> None:
        self._signals.append(name)

    def watch(self, find_dead_process: Callable[[], str | None] = lambda: None) -> Ending:
        """Serve the ranks until the job's end is known. They wait for `dismiss`."""
        while not self._all_ended() and not self._has_failed():
            self._serve()
            self._act_on_signals()
            if self._deadline is not None and time.monotonic() >= self._deadline:
                self._ask_to_stop(WALL_TIME)
            if find_dead_process():
                self._endings.append(Ending(Cause.LOST))
            elif is_hung([rank.heartbeat for rank in self._ranks], self._clock, self._watchdog_timeout):
                return self._examine_hang()
        self._serve_until(self._all_ended, _GRACE_SECONDS.get(self._worst().cause, 0))
        ending = self._worst()
        if ending.cause is Cause.ABANDONED and self._is_check:  # the signal went to the ranks alone
            return _interrupted_check(ending.text)
        if ending.cause is not Cause.LOST:
            return ending
        if "SIGTERM" in self.stop_requests and not any(rank.heartbeat.training_has_begun for rank in self._ranks):
            return Ending(Cause.ABANDONED, "SIGTERM")  # SLURM also sent it to a rank that had no handler yet
        self._serve_until(lambda: find_dead_process() is not None, 1.0)
        return Ending(Cause.LOST, "; ".join(part for part in (ending.text, find_dead_process()) if part))

    def dismiss(self, ending: Ending, exit_code: int, all_have_exited: Callable[[], bool] = lambda: True) -> None:
        """Let the ranks go: at their own pace after a good run, else at once and with `exit_code`."""
        self._is_over = True
        tidy = ending.cause >= Cause.STOPPED
        self._broadcast("release" if tidy else "exit", code=exit_code)
        self._serve_until(lambda: not any(rank.connected for rank in self._ranks), _TIDY_EXIT_SECONDS if tidy else 2)
        for rank in self._ranks:
            if tidy and rank.guard and not rank.connected:
                rank.guard.send_line("FAREWELL")
            elif rank.guard:
                self._drop(rank.guard)
        self._serve_until(all_have_exited, 5)  # to turn away ranks that were still starting

    def close(self) -> None:
        """Each guard that was not sent FAREWELL now kills its rank."""
        for key in list(self._selector.get_map().values()):
            (key.data.socket if key.data else self._listener).close()
        self._selector.close()

    def _all_ended(self) -> bool:
        return all(rank.ending for rank in self._ranks)

    def _has_failed(self) -> bool:
        return any(ending.cause < Cause.STOPPED for ending in self._endings)

    def _worst(self) -> Ending:
        return min(self._endings, key=lambda ending: ending.cause)

    def _act_on_signals(self) -> None:
        while self._signals:
            name = self._signals.pop(0)
            if name == "SIGTSTP":  # Ctrl-Z reaches only the terminal's process group, which the ranks have left
                self._signal_ranks("STOP")
                os.kill(os.getpid(), signal.SIGSTOP)
                self._signal_ranks("CONT")
            elif self._is_check:
                self._endings.append(_interrupted_check(name))
            elif name not in self.stop_requests:
                if name == "SIGINT":
                    tell("\nStopping after this step. Press Ctrl-C again to leave without saving.")
                self._ask_to_stop(name)
            elif name == "SIGINT" and self._clock - self.stop_requests[name] > _ECHO_SECONDS:
                self._endings.append(Ending(Cause.INTERRUPTED, "interrupted again; left without saving"))

    def _ask_to_stop(self, reason: str) -> None:
        if reason not in self.stop_requests:
            self.stop_requests[reason] = self._clock
            self._broadcast("stop", reason=reason)

    def _examine_hang(self) -> Ending:
        now = self._clock
        self._serve_until(lambda: all(rank.heartbeat.heard_at > now for rank in self._ranks), QUIET_SECONDS)
        heartbeats = [replace(rank.heartbeat) for rank in self._ranks]  # as they are before frozen ranks wake
        self._signal_ranks(STACKS_SIGNAL.name.removeprefix("SIG"))
        self._signal_ranks("CONT")
        self._serve_until(lambda: all(rank.guard.unread for rank in self._ranks if rank.guard), 3.0)
        self._serve_until(lambda: False, 0.5)  # a dump comes in many small writes
        stacks = {rank.heartbeat.rank: rank.guard.unread.decode(errors="replace") for rank in self._ranks if rank.guard}
        return Ending(Cause.HANG, describe_hang(heartbeats, stacks, now))

    def _broadcast(self, kind: str, **fields: object) -> None:
        for rank in self._ranks:
            if rank.channel and rank.connected:
                rank.channel.send(kind, **fields)

    def _signal_ranks(self, name: str) -> None:
        for rank in self._ranks:
            if rank.guard:
                rank.guard.send_line(name)

    def _serve_until(self, done: Callable[[], bool], seconds: float) -> None:
        limit = self._clock + seconds
        while not done() and self._clock < limit:
            self._serve()

    def _serve(self) -> None:
        events = self._selector.select(_TICK_SECONDS)
        # Time during which we were suspended ourselves (Ctrl-Z, scontrol suspend) does not count towards timeouts.
        now = time.monotonic()
        self._clock += min(now - self._clock_read_at, 1.0)
        self._clock_read_at = now
        for key, _ in events:
            if key.data is None:
                self._accept()
            elif key.data.receive():
                self._read(key.data)
            else:
                self._drop(key.data)

    def _accept(self) -> None:
        with suppress(OSError):  # the caller has already hung up
            connection, _ = self._listener.accept()
            connection.settimeout(10)
            self._selector.register(connection, selectors.EVENT_READ, Channel(connection))

    def _read(self, channel: Channel) -> None:
        if channel not in self._owners:
            self._admit(channel)
        rank = self._owners.get(channel)
        while rank and channel is rank.channel and (message := channel.next_message()):
            if message["kind"] == "phase":
                self._note_phase(rank, message)
            else:
                self._note_ending(rank, Ending(Cause(message["cause"]), message["text"]))

    def _admit(self, channel: Channel) -> None:
        if b"\n" not in channel.unread and len(channel.unread) < _LONGEST_HELLO:
            return
        try:
            hello = channel.next_message() or {}
            rank = self._ranks[hello["rank"]]
            seat = rank.guard if hello["role"] == "guard" else rank.channel
            admitted = secrets.compare_digest(hello["token"], self.address.token) and seat is None
        except (ValueError, LookupError, TypeError, RecursionError):
            admitted = False
        if not admitted or self._is_over:
            self._drop(channel)
            return
        self._owners[channel] = rank
        if hello["role"] == "guard":
            rank.guard = channel
            return
        rank.channel, rank.connected = channel, True
        rank.heartbeat.place = f"{hello['host']}, pid {hello['pid']}"
        channel.send("welcome", job_spec=self._job_spec)
        for reason in self.stop_requests:
            channel.send("stop", reason=reason)

    def _note_phase(self, rank: _Rank, message: Message) -> None:
        heartbeat = rank.heartbeat
        heartbeat.heard_at = self._clock
        heartbeat.training_has_begun |= message["begun"]
        if message["since"] != rank.phase_id:
            rank.phase_id = message["since"]
            heartbeat.phase, heartbeat.bounded = message["name"], message["bounded"]
            heartbeat.entered_at = self._clock - min(message["age"], 1.0)

    def _note_ending(self, rank: _Rank, ending: Ending) -> None:
        if rank.ending is None:
            rank.ending = ending
            self._endings.append(ending)

    def _drop(self, channel: Channel) -> None:
        with suppress(ValueError):  # dropped before
            self._selector.unregister(channel.socket)
        channel.socket.close()
        rank = self._owners.get(channel)
        if rank and channel is rank.channel:
            rank.connected = False
            self._note_ending(
                rank, Ending(Cause.LOST, f"{rank.heartbeat.name} died, last seen in phase '{rank.heartbeat.phase}'")
            )


def _interrupted_check(reason: str) -> Ending:
    return Ending(Cause.INTERRUPTED, f"interrupted by {reason} before the check was done")


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
