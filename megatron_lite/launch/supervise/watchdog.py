"""Detect a hang from the ranks' heartbeats, and find the rank that caused it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

START_UP_SECONDS = 300  # the least that is allowed for loading torch from a cold network file system
QUIET_SECONDS = 3  # several missed heartbeats
_IN_A_COLLECTIVE = re.compile(r"torch/distributed/|deepspeed/comm/|megatron_lite/parallel/tensor")


@dataclass
class Heartbeat:
    """What is known of one rank. Times are on the supervisor's clock."""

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


def is_hung(heartbeats: Sequence[Heartbeat], now: float, timeout: float) -> bool:
    if not timeout:
        return False
    if not all(heartbeat.training_has_begun for heartbeat in heartbeats):
        timeout = max(timeout, START_UP_SECONDS)
    if any(now - heartbeat.heard_at > max(timeout, QUIET_SECONDS) for heartbeat in heartbeats):
        return True
    # While one rank advances or builds a cache, the others may rightly be waiting for it.
    return all(heartbeat.bounded and now - heartbeat.entered_at > timeout for heartbeat in heartbeats)


def describe_hang(heartbeats: Sequence[Heartbeat], stacks: dict[int, str], now: float) -> str:
    """Name the likeliest culprit, with all its stacks. Ranks that are in the same place share one entry.

    `now` is when the hang was found; every rank that is able to has sent a heartbeat since.
    """

    def is_silent(heartbeat: Heartbeat) -> bool:
        return heartbeat.heard_at <= now

    def most_suspect_first(heartbeat: Heartbeat) -> tuple[bool, bool, float]:
        innermost = _main_thread(stacks.get(heartbeat.rank, "")).partition("\n")[0]
        return not is_silent(heartbeat), bool(_IN_A_COLLECTIVE.search(innermost)), heartbeat.entered_at

    culprit = min(heartbeats, key=most_suspect_first)
    symptom = "stopped answering" if is_silent(culprit) else "is stuck"
    lines = [
        f"the watchdog ended the job: {culprit.name} {symptom} in phase '{culprit.phase}', "
        f"which began {max(0.0, now - culprit.entered_at):.0f} s ago.",
        "If that phase is only slow, raise watchdog_timeout.",
        f"\nStacks of rank {culprit.rank}:\n{stacks.get(culprit.rank, '').rstrip() or '  none could be had'}",
    ]
    others = defaultdict(list)
    for heartbeat in heartbeats:
        if heartbeat is not culprit:
            others[heartbeat.phase, _main_thread(stacks.get(heartbeat.rank, ""))].append(str(heartbeat.rank))
    for (phase, stack), ranks in others.items():
        lines.append(f"\nRank {', '.join(ranks)} in phase '{phase}':\n{stack or '  no stack could be had'}")
    return "\n".join(lines)


def _main_thread(dump: str) -> str:
    """faulthandler lists the main thread last, under a heading, with the innermost frame first."""
    return dump.rstrip().rpartition("\n\n")[2].partition("\n")[2]
