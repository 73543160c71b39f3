"""A run's clock."""

import math
import time


class Clock:
    """Measures search time. It is stopped while a run queues or compiles, which `limit` thus excludes."""

    def __init__(self, limit: float | None, offset: float = 0.0) -> None:
        self.limit = math.inf if limit is None else limit
        self._offset = offset
        self._start_time: float | None = None

    def start(self) -> None:
        if self._start_time is None:
            self._start_time = time.monotonic()

    def stop(self) -> None:
        self._offset, self._start_time = self.elapsed, None

    @property
    def elapsed(self) -> float:
        return self._offset + (0.0 if self._start_time is None else time.monotonic() - self._start_time)

    @property
    def expired(self) -> bool:
        return self.elapsed >= self.limit
