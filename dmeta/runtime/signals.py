"""Convert Ctrl-C and SIGTERM into a request to stop between evaluations."""

import ctypes
import signal
import threading
from types import FrameType
from typing import Any


class StopSignals:
    """While active, the first Ctrl-C sets `reason`, and a second signal raises KeyboardInterrupt.

    With `defer_sigterm`, SIGTERM is handled likewise, and raised again when the block exits.
    """

    def __init__(self, defer_sigterm: bool) -> None:
        self.reason: str | None = None
        #: Cleared while the final checkpoint is written, which a repeated signal must not abort.
        self.may_raise = True
        self._numbers = [signal.SIGINT, signal.SIGTERM] if defer_sigterm else [signal.SIGINT]
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> StopSignals:
        if threading.current_thread() is threading.main_thread():
            for number in self._numbers:
                if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    self._previous_handlers[number] = handler
                    self._install_handler(number)
        return self

    def _install_handler(self, number: int) -> None:
        signal.signal(number, self._handle_signal)
        if number == signal.SIGTERM:
            _reset_on_delivery(number)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        self._install_handler(number)
        is_repeated = self.reason is not None
        self.reason = "terminated" if number == signal.SIGTERM else self.reason or "interrupted"
        if is_repeated and self.may_raise:
            raise KeyboardInterrupt

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        if self.reason == "terminated":
            signal.raise_signal(signal.SIGTERM)


def _reset_on_delivery(number: int) -> None:
    """Make the kernel restore the default action when it delivers the signal (SA_RESETHAND).

    An objective that hangs in native code never lets the Python handler run and reinstall itself, so the
    second signal then terminates the process.
    """
    get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    if (set_handler := getattr(ctypes.pythonapi, "sysv_signal", None)) is not None:  # glibc only
        set_handler(number, ctypes.c_void_p(get_handler(number)))
