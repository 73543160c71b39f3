"""Clean up when a signal terminates the process, which skips `with` and `finally` blocks."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

SIGNALS = [signal.Signals[name] for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]

# Each with the id of the process that registered it, since a fork inherits this list.
_callbacks: list[tuple[int, Callable[[], object]]] = []


@contextlib.contextmanager
def call_on_termination(callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` before SIGTERM or SIGHUP ends the process. A program's own handlers are kept."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [n for n in SIGNALS if is_main_thread and signal.getsignal(n) == signal.SIG_DFL]
    _callbacks.append(entry := (os.getpid(), callback))
    for number in numbers:
        signal.signal(number, _handle_signal)
    try:
        yield
    finally:
        _callbacks.remove(entry)
        for number in numbers:
            if signal.getsignal(number) is _handle_signal:
                signal.signal(number, signal.SIG_DFL)


def _handle_signal(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_DFL)
    for pid, callback in _callbacks[::-1]:
        if pid == os.getpid():
            with contextlib.suppress(Exception):
                callback()
    signal.raise_signal(number)
