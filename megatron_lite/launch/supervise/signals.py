"""The signals that ask a job to save and leave."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
STACKS_SIGNAL = signal.SIGUSR2


@contextmanager
def handling(signals: Iterable[signal.Signals], handler: Callable[[str], None]) -> Iterator[None]:
    """Call `handler` with the name of each signal that arrives. Only the main thread can do so; others do nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {each: signal.signal(each, lambda number, _: handler(signal.Signals(number).name)) for each in signals}
    try:
        yield
    finally:
        for each, old_handler in previous.items():
            signal.signal(each, old_handler)
