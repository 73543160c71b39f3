"""The child side of `ProcessEvaluator`: a supervisor process, and the runner process that it forks.

The runner calls the objective. The supervisor runs no user code, so it can always end the runner and its
descendants, also after the parent has been killed. It forks a replacement in milliseconds.
"""

import contextlib
import ctypes
import gc
import os
import pickle
import select
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np
import psutil
from numba.core import event

from dmeta.evaluation.base import EvaluationLimits
from dmeta.evaluation.nested_processes import allow_multiprocessing
from dmeta.evaluation.python import PythonEvaluator

#: Commands to the supervisor. It replies to the first two with the runner's process id or exit code.
START_RUNNER, STOP_RUNNER, EXIT = b"r", b"s", b"x"
#: What a runner may send before its reply.
PAUSE_TIMEOUT, RESUME_TIMEOUT = True, False
REPLY_FORMAT = struct.Struct("i")
TERMINATED_EXIT_CODE = 128 + signal.SIGTERM
POLL_SECONDS = 0.1
#: The time between SIGTERM, which lets `finally` blocks and programs clean up, and SIGKILL.
GRACE_SECONDS = 1.0
PR_SET_CHILD_SUBREAPER = 36

#: True while a runner imports the objective's modules.
is_loading_objective = False


class _Runner:
    """The supervisor's handle of a runner, which serves requests on `channel`."""

    def __init__(self, pid: int, channel: socket.socket) -> None:
        self.pid, self.channel = pid, channel
        self.exit_code: int | None = None

    def reap_children(self) -> bool:
        """Collect the children that have exited, and return whether any remain."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self.pid:
                    self.exit_code = os.waitstatus_to_exitcode(child[1])
        except ChildProcessError:
            return False
        return True

    def stop_processes(self) -> int:
        """End the runner and its descendants, and return its exit code."""
        self._signal_descendants(signal.SIGTERM)
        kill_time = time.monotonic() + GRACE_SECONDS
        # A process in uninterruptible I/O outlasts SIGKILL.
        while self.reap_children() and time.monotonic() < kill_time + GRACE_SECONDS:
            if time.monotonic() > kill_time:
                self._signal_descendants(signal.SIGKILL)
            time.sleep(0.005)
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)  # outside Linux, orphans are not descendants
        with self.channel, contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)
        return -signal.SIGKILL if self.exit_code is None else self.exit_code

    def _signal_descendants(self, number: int) -> None:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


class _CompileListener(event.Listener):
    """Pauses the timeout while numba compiles. Each new runner would otherwise time out in turn."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._thread_id, self._depth = connection, threading.get_native_id(), 0

    def on_start(self, _: Any) -> None:
        self._change_depth(1)

    def on_end(self, _: Any) -> None:
        self._change_depth(-1)

    def _change_depth(self, step: int) -> None:
        if threading.get_native_id() == self._thread_id:  # not a thread or a fork of the objective
            was_compiling, self._depth = self._depth > 0, self._depth + step
            if was_compiling != (self._depth > 0):
                self._connection.send(RESUME_TIMEOUT if was_compiling else PAUSE_TIMEOUT)


def run_supervisor(control_descriptor: int, parent_pid: int) -> NoReturn:
    """Execute the commands on the control socket until the parent exits or sends `EXIT`."""
    control = socket.socket(fileno=control_descriptor)
    signal.signal(signal.SIGTERM, lambda *_: None)  # a job's time limit signals every process
    if sys.platform == "linux":  # adopt the programs that outlive their parent or start their own session
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    gc.freeze()
    poller = select.poll()
    poller.register(control, select.POLLIN)
    runner: _Runner | None = None
    reply = 0
    with contextlib.suppress(ConnectionError):
        while os.getppid() == parent_pid:
            if not poller.poll(1000 * POLL_SECONDS):
                if runner is not None and (not runner.reap_children() or runner.exit_code is not None):
                    reply, runner = runner.stop_processes(), None
                continue
            command, descriptors, *_ = socket.recv_fds(control, 1, 1)
            if command == START_RUNNER:
                if not (reply := os.fork()):
                    control.close()
                    _serve_requests(descriptors[0])
                runner = _Runner(reply, socket.socket(fileno=descriptors[0]))
            elif command != STOP_RUNNER:
                break
            elif runner is not None:
                reply, runner = runner.stop_processes(), None
            control.sendall(REPLY_FORMAT.pack(reply))
    if runner is not None:
        runner.stop_processes()
    os._exit(0)


def _serve_requests(descriptor: int) -> NoReturn:
    """Load a `PythonEvaluator`, and reply to each request with its outputs or its exception."""
    os.setpgid(0, 0)
    os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED_EXIT_CODE))
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    np.random.seed()  # noqa: NPY002 (every fork has the same global state)
    allow_multiprocessing()
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        evaluator = _load_evaluator(connection)
        event.register("numba:compiler_lock", _CompileListener(connection))
        while True:
            x, first_row, seed, target, deadline = connection.recv()
            try:
                reply: Any = evaluator.evaluate_batch(x, first_row, seed, EvaluationLimits(target, deadline))
            except (Exception, KeyboardInterrupt) as error:
                trace = "".join(traceback.format_exception(error.__cause__ or error))
                error.add_note(f"\nIn the objective's process:\n{trace}")
                reply = error
            sys.stdout.flush()
            connection.send(reply)
    sys.exit()


def _load_evaluator(connection: Connection) -> PythonEvaluator:
    """Receive the evaluator, which no timeout limits. Reply with None or an error message."""
    global is_loading_objective
    serialized, is_loading_objective = connection.recv_bytes(), True
    try:
        evaluator = pickle.loads(serialized)
    except Exception as error:
        connection.send(f"{type(error).__name__}: {error}")
        sys.exit()
    is_loading_objective = False
    connection.send(None)
    return evaluator
