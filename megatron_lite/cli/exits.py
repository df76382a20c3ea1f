"""How a command ends: its exit code, and a message in place of a traceback where one explains it."""

import os
import sys

from megatron_lite import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType

INTERRUPTED = 130


def exit_code_of(command: "Callable[[], int | None]") -> int:
    try:
        return _interruptible(command)
    except KeyboardInterrupt:
        return INTERRUPTED


def _interruptible(command: "Callable[[], int | None]") -> int:
    import signal

    ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler  # a background job ignores Ctrl-C
    try:
        if ours:
            signal.signal(signal.SIGINT, _interrupt)
    except ValueError:  # not the main thread
        ours = False
    try:
        return _explained(command)
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _explained(command: "Callable[[], int | None]") -> int:
    from megatron_lite.utils.errors import TrainingError, UserError

    try:
        code = command() or 0
        sys.stdout.flush()
        return code
    except (UserError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (MemoryError, RuntimeError) as error:
        from megatron_lite.utils.machine import out_of_memory_message

        if (message := out_of_memory_message(error)) is None:
            raise
        print(f"error: {message}.", file=sys.stderr)
        return 1


def _interrupt(number: int, frame: "FrameType | None") -> None:
    """Inside an import, leave at once: compiled modules turn KeyboardInterrupt into other errors, or abort on it."""
    while frame is not None:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            os._exit(INTERRUPTED)
        frame = frame.f_back
    raise KeyboardInterrupt
