"""Messages for the person at the terminal. They go to stderr, from the first rank only."""

import os
import sys

from tqdm import tqdm

from megatron_lite.utils.redaction import redact

_notices: list[str] = []


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_first_rank():
        tqdm.write(redact(message), file=sys.stderr)  # keeps a progress bar intact
        sys.stderr.flush()


def notice(message: str) -> None:
    """Tell the user, once, of something done differently from what they may expect."""
    if (message := redact(message)) not in _notices:
        _notices.append(message)
        say(f"notice: {message}")


def notices_so_far() -> list[str]:
    return list(_notices)


def forget_notices() -> None:
    _notices.clear()
