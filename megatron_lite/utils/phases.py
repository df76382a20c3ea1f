"""What this process is doing, and since when: the sign of life that the watchdog reads."""

import time
from typing import NamedTuple


class Phase(NamedTuple):
    name: str
    since: float  # on the clock of time.monotonic()
    bounded: bool  # false for a wait that may rightly take hours, such as building a data cache


_current = Phase("starting", time.monotonic(), bounded=True)


def enter_phase(name: str, bounded: bool = True) -> None:
    global _current
    _current = Phase(name, time.monotonic(), bounded)


def current_phase() -> Phase:
    return _current
