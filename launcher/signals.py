"""Stop signals become a flag, which the loop reads between steps."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..processes import STOP_SIGNALS


@contextmanager
def handling(handler: Callable[[int], None]) -> Iterator[None]:
    """Hand each stop signal to `handler`, those that were held while the process started included."""
    if threading.current_thread() is not threading.main_thread():  # Python delivers signals there alone
        yield
        return
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in STOP_SIGNALS}
    held = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, held)
        for number, earlier in before.items():
            signal.signal(number, earlier)
