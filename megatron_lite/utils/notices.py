"""Progress messages (INFO) and notices (WARNING), from rank 0 only, on the logger `megatron_lite`.

By default they go to stderr and not to the root logger, which other libraries configure as they are imported. A host
program routes them by giving the logger handlers of its own.
"""

import logging
import os
import sys
from collections.abc import Iterable

from tqdm import tqdm

from megatron_lite.utils.redaction import redact

logger = logging.getLogger("megatron_lite")
_notices: list[str] = []


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)  # keeps a progress bar intact
        sys.stderr.flush()


if not logger.handlers:
    logger.addHandler(_StderrHandler())
    logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str, level: int = logging.INFO) -> None:
    if is_first_rank():
        logger.log(level, redact(message))


def notice(message: str) -> None:
    """Tell the user, once, of something done differently from what they may expect."""
    if (message := redact(message)) not in _notices:
        _notices.append(message)
        say(f"notice: {message}", logging.WARNING)


def remember_notices(messages: Iterable[str]) -> None:
    """Record notices that another process has already shown."""
    _notices.extend([message for message in messages if message not in _notices])


def notices_so_far() -> list[str]:
    return list(_notices)


def forget_notices() -> None:
    _notices.clear()
