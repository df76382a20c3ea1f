"""Telling from the ranks' heartbeats that a job hangs, and which rank is to blame."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

START_UP_SECONDS = 300  # the least that is allowed for loading torch from a cold network file system
QUIET_SECONDS = 3  # several missed heartbeats
_IN_A_COLLECTIVE = re.compile(r"torch/distributed/|deepspeed/comm/|megatron_lite/parallel/tensor")


@dataclass
class Heartbeat:
    """What is known of one rank. Times are on the monitor's clock."""

    rank: int
    place: str = ""
    phase: str = "not started"
    bounded: bool = True
    training_has_begun: bool = False
    entered_at: float = 0.0
    heard_at: float = 0.0

    @property
    def name(self) -> str:
        return f"rank {self.rank} ({self.place})" if self.place else f"rank {self.rank}"


def is_hung(pulses: Sequence[Heartbeat], now: float, timeout: float) -> bool:
    if not timeout:
        return False
    if not all(pulse.training_has_begun for pulse in pulses):
        timeout = max(timeout, START_UP_SECONDS)
    if any(now - pulse.heard_at > max(timeout, QUIET_SECONDS) for pulse in pulses):
        return True
    # While one rank advances or builds a cache, the others may rightly be waiting for it.
    return all(pulse.bounded and now - pulse.entered_at > timeout for pulse in pulses)


def describe_hang(pulses: Sequence[Heartbeat], stacks: dict[int, str], now: float) -> str:
    """Name the likeliest culprit, with all its stacks. Ranks that are in the same place share one entry.

    `now` is when the hang was found; every rank that is able to has sent a heartbeat since.
    """

    def is_silent(pulse: Heartbeat) -> bool:
        return pulse.heard_at <= now

    def innocence(pulse: Heartbeat) -> tuple[bool, bool, float]:
        innermost = _main_thread(stacks.get(pulse.rank, "")).partition("\n")[0]
        return not is_silent(pulse), bool(_IN_A_COLLECTIVE.search(innermost)), pulse.entered_at

    culprit = min(pulses, key=innocence)
    symptom = "stopped answering" if is_silent(culprit) else "is stuck"
    lines = [
        f"the watchdog ended the job: {culprit.name} {symptom} in phase '{culprit.phase}', "
        f"which began {max(0.0, now - culprit.entered_at):.0f} s ago.",
        "If that phase is only slow, raise watchdog_timeout.",
        f"\nStacks of rank {culprit.rank}:\n{stacks.get(culprit.rank, '').rstrip() or '  none could be had'}",
    ]
    others = defaultdict(list)
    for pulse in pulses:
        if pulse is not culprit:
            others[pulse.phase, _main_thread(stacks.get(pulse.rank, ""))].append(str(pulse.rank))
    for (phase, stack), ranks in others.items():
        lines.append(f"\nRank {', '.join(ranks)} in phase '{phase}':\n{stack or '  no stack could be had'}")
    return "\n".join(lines)


def _main_thread(dump: str) -> str:
    """faulthandler lists the main thread last, under a heading, with the innermost frame first."""
    return dump.rstrip().rpartition("\n\n")[2].partition("\n")[2]
