"""The parent's handle of one supervisor process and its runner."""

import contextlib
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from dmeta.errors import InputError
from dmeta.evaluation import supervisor

POLL_SECONDS = 0.05
# Unlike `multiprocessing`, this does not import the caller's `__main__`, and works in a daemon process.
BOOTSTRAP_CODE = (
    "import sys; _, descriptor, parent_pid, *sys.path = sys.argv; del sys.argv[1:]; "
    f"from {supervisor.__name__} import run_supervisor; run_supervisor(int(descriptor), int(parent_pid))"
)


class RequestCancelled(Exception):
    """The caller stopped waiting for a reply."""


class RunnerExited(Exception):
    """The runner exited before it replied."""

    def __init__(self, exit_code: int) -> None:
        is_signal = -exit_code in signal.Signals
        super().__init__(signal.Signals(-exit_code).name if is_signal else f"exit code {exit_code}")
        self.is_terminated = exit_code in (-signal.SIGTERM, supervisor.TERMINATED_EXIT_CODE)


class ChildProcess:
    """Sends requests to a runner, one at a time. All its processes end when it is closed or freed."""

    def __init__(self, serialized_evaluator: bytes) -> None:
        if supervisor.is_loading_objective:
            raise InputError(
                'Importing its module starts a search. Put that under `if __name__ == "__main__":`'
            )
        self._serialized_evaluator, self._owner_pid = serialized_evaluator, os.getpid()
        self._control, child_end = socket.socketpair()
        self._control.setblocking(True)
        with child_end:
            child_end.setblocking(True)
            arguments = map(str, [child_end.fileno(), os.getpid(), *sys.path])
            self._supervisor = subprocess.Popen(
                [sys.executable, "-c", BOOTSTRAP_CODE, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[child_end.fileno()],
                start_new_session=True,  # the terminal's Ctrl-C reaches only the parent
            )
        self._connection: Connection | None = None
        self._runner_pid = 0
        self.close = weakref.finalize(self, _stop_supervisor, self._supervisor, self._control, os.getpid())

    @property
    def is_usable(self) -> bool:
        """False if the supervisor has exited, or if this handle was inherited through a fork."""
        return self._owner_pid == os.getpid() and self._supervisor.poll() is None

    def start_runner(self, should_cancel: Callable[[], bool]) -> None:
        """Start a runner, unless one is waiting. Raise InputError if it cannot load the objective."""
        if self._connection is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._runner_pid, 0)
                if not _is_readable(self._connection, 0):
                    return
            self._stop_runner()  # it exited while idle, which is no solution's failure
        own_end, runner_end = socket.socketpair()
        own_end.setblocking(True)
        self._connection = Connection(own_end.detach())
        try:
            with runner_end:
                runner_end.setblocking(True)
                socket.send_fds(self._control, [supervisor.START_RUNNER], [runner_end.fileno()])
            _wait_until_readable(self._control, math.inf, should_cancel)
            self._runner_pid = self._receive_reply()
            self._connection.send_bytes(self._serialized_evaluator)
            _wait_until_readable(self._connection, math.inf, should_cancel)
            message = self._connection.recv()
        except EOFError, ConnectionError:
            message = f"It exited with {RunnerExited(self._stop_runner())}"
        except BaseException:
            self.close()
            raise
        if message is not None:
            self.close()
            raise InputError(f"A child process cannot load the objective. {message}")

    def send_request(self, request: Any, timeout: float, should_cancel: Callable[[], bool]) -> Any:
        """Return the runner's reply. After TimeoutError or any other exception, its processes have ended."""
        assert self._connection is not None
        try:
            self._connection.send(request)
            is_paused = False
            while True:
                start_time = time.monotonic()
                _wait_until_readable(self._connection, math.inf if is_paused else timeout, should_cancel)
                timeout -= 0 if is_paused else time.monotonic() - start_time
                if not isinstance(reply := self._connection.recv(), bool):
                    return reply
                is_paused = reply == supervisor.PAUSE_TIMEOUT
        except TimeoutError:
            self._stop_runner()
            raise
        except EOFError, OSError:
            raise RunnerExited(self._stop_runner()) from None
        except BaseException:
            self.close()
            raise

    def _stop_runner(self) -> int:
        """End the runner and its descendants, and return its exit code."""
        assert self._connection is not None
        connection, self._connection = self._connection, None
        try:
            self._control.sendall(supervisor.STOP_RUNNER)
            return self._receive_reply()
        except EOFError, ConnectionError:  # the supervisor was killed
            if self._runner_pid:
                with contextlib.suppress(OSError):
                    os.killpg(self._runner_pid, signal.SIGKILL)
            return self._supervisor.wait()
        except BaseException:
            self.close()
            raise
        finally:
            connection.close()

    def _receive_reply(self) -> int:
        if not (reply := self._control.recv(supervisor.REPLY_FORMAT.size, socket.MSG_WAITALL)):
            raise EOFError
        return supervisor.REPLY_FORMAT.unpack(reply)[0]


def _is_readable(source: Any, seconds: float) -> bool:
    poller = select.poll()
    poller.register(source, select.POLLIN)
    return bool(poller.poll(1000 * seconds))


def _wait_until_readable(source: Any, timeout: float, should_cancel: Callable[[], bool]) -> None:
    deadline = time.monotonic() + timeout
    while not _is_readable(source, min(max(deadline - time.monotonic(), 0), POLL_SECONDS)):
        if should_cancel():
            raise RequestCancelled
        if time.monotonic() >= deadline and not _is_readable(source, 0):
            raise TimeoutError


def _stop_supervisor(process: subprocess.Popen[bytes], control: socket.socket, owner_pid: int) -> None:
    with control:
        if os.getpid() == owner_pid:
            with contextlib.suppress(OSError):
                control.sendall(supervisor.EXIT)
            process.wait()
