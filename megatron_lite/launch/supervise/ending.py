"""How a job ended, its exit code, and whether a restart could help."""

from dataclasses import dataclass
from enum import IntEnum

from megatron_lite.utils.notices import logger
from megatron_lite.utils.redaction import redact

WALL_TIME = "exit_duration_in_mins"


class Cause(IntEnum):
    """When ranks disagree the lowest wins, since the higher ones are often its consequences."""

    USER_ERROR = 1
    TRAINING_ERROR = 2
    INTERRUPTED = 3  # by a second Ctrl-C, or a check by any request to stop
    HANG = 4
    LOST = 5  # a process exited without reporting
    CRASH = 6
    CHECK_FAILED = 7
    ABANDONED = 8  # asked to stop before there was anything to save
    STOPPED = 9
    CHECK_PASSED = 10
    FINISHED = 11


_EXIT_CODES = {Cause.USER_ERROR: 2, Cause.INTERRUPTED: 130}


@dataclass(frozen=True)
class Ending:
    cause: Cause
    text: str = ""  # the error, what asked for the stop, or a check's report

    @property
    def exit_code(self) -> int:
        return 0 if self.cause >= Cause.ABANDONED else _EXIT_CODES.get(self.cause, 1)

    @property
    def is_report(self) -> bool:
        return self.cause in (Cause.CHECK_PASSED, Cause.CHECK_FAILED)

    @property
    def is_restartable(self) -> bool:
        """Whether another attempt could end otherwise."""
        return self.cause in (Cause.HANG, Cause.LOST, Cause.CRASH)

    def show(self) -> None:
        if self.cause is Cause.ABANDONED:
            tell(f"Stopped by {self.text} before the first step; there was nothing to save.")
        elif self.exit_code and not self.is_report:
            tell(f"error: {self.text}")


def tell(message: str) -> None:
    """Log a message about the whole job. Unlike `say`, this does not depend on $RANK."""
    logger.warning(redact(message))
