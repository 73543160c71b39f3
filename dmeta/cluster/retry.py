"""The policy for lost workers, shared by islands, shared evaluations and the task pool."""

from collections import Counter
from collections.abc import Hashable

from dmeta.errors import ClusterError

MAX_RETRIES = 3


class RetryPolicy:
    """The work of a lost worker is retried on another, at most `MAX_RETRIES` times without progress."""

    def __init__(self) -> None:
        self._loss_counts: Counter[Hashable] = Counter()
        self.has_losses = False

    def record_loss(self, key: Hashable, description: str) -> None:
        """Count a lost worker against the work `key`. Raise ClusterError if it must not be retried."""
        self._loss_counts[key] += 1
        self.has_losses = True
        if self._loss_counts[key] > MAX_RETRIES:
            raise ClusterError(
                f"{description} lost its worker {self._loss_counts[key]} times without progress. "
                "The objective probably crashes its process or runs out of memory; see the workers' logs."
            )

    def record_progress(self, key: Hashable) -> None:
        self._loss_counts.pop(key, None)

    def is_retry(self, key: Hashable) -> bool:
        return key in self._loss_counts


class HeartbeatMonitor:
    """A worker is unresponsive once its heartbeat is `timeout` seconds late."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._due_times: dict[Hashable, float] = {}

    def record_heartbeat(self, worker: Hashable, now: float, interval: float = 0.0) -> None:
        """Record a heartbeat. The next is due after `interval` seconds.

        `timeout` doubles if `worker` was unresponsive, since the objective can hold the GIL that long.
        """
        if not self.is_responsive(worker, now):
            self.timeout *= 2
        self._due_times[worker] = now + interval

    def is_responsive(self, worker: Hashable, now: float) -> bool:
        """Return True also before the first heartbeat, since a worker may be compiling."""
        return now - self._due_times.get(worker, now) < self.timeout
