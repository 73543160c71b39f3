"""The long-lived Dask actor that runs one island."""

import math
import time

from distributed import get_worker

from dmeta.cluster import dask_compat
from dmeta.cluster.messages import VersionedSnapshot
from dmeta.cluster.worker_actor import WorkerActor
from dmeta.cluster.worker_state import IslandHandle, run_in_thread
from dmeta.runtime.island import Island
from dmeta.runtime.migration import MigrantsBySender, select_migrants
from dmeta.solutions import Solutions

SNAPSHOT_SECONDS = 0.1


class IslandActor:
    """Shares the search thread with the other islands of its worker, until the driver removes it."""

    def __init__(self, worker_actor_key: bytes, assignment_id: int, index: int) -> None:
        parent: WorkerActor = dask_compat.get_actors(get_worker())[worker_actor_key.decode()]
        self.state, self.transport = parent.state, parent.transport
        self.assignment_id, self.handle = assignment_id, IslandHandle(index)
        self.island = Island(self.state.config, index)
        self.island.prepare(self.state.max_threads)
        self._version: int | None = None  # None until the driver's first snapshot arrives
        self._last_snapshot_time = -math.inf
        self.state.loop.call_soon_threadsafe(self._start_island)

    def _start_island(self) -> None:
        if not self.state.is_stopping:
            self.state.register_island(self.assignment_id, self.handle)
            self.state.start_task(self._run_island())

    async def _run_island(self) -> None:
        state, handle = self.state, self.handle
        while True:
            handle.wake_event.clear()
            has_command = self.assignment_id in state.incoming_snapshots
            incoming = state.incoming_snapshots.pop(self.assignment_id, None)
            if has_command and incoming is None:
                state.publish_snapshot(self.assignment_id, self._create_snapshot())
                state.unregister_island(self.assignment_id)
                return
            if has_command or self._has_work():
                handle.is_busy = True
                migrants = state.migrants.pop(handle.index, {})
                emigrants, snapshot = await run_in_thread(
                    state.search_executor, self._run_slices, incoming, migrants
                )
                if emigrants is not None:
                    self.transport.send_migrants(handle.index, emigrants)
                state.publish_snapshot(self.assignment_id, snapshot)
                continue
            if handle.is_busy:
                state.publish_snapshot(self.assignment_id, self._create_snapshot())
                state.mark_island_idle(self.assignment_id, self.island.stop_reason == "target")
            await handle.wake_event.wait()

    def _has_work(self) -> bool:
        if self._version is None or not self.state.may_search:
            return False
        has_migrants = self.island.index in self.state.migrants
        return self.island.is_runnable or (has_migrants and self.island.stop_reason == "stalled")

    def _run_slices(
        self, incoming: VersionedSnapshot | None, migrants: MigrantsBySender
    ) -> tuple[Solutions | None, VersionedSnapshot | None]:
        """Search until there is something to send or receive: each return leaves the thread idle."""
        if incoming is not None:
            if self.island.match_worker_count(incoming.snapshot):
                self.island.prepare(self.state.max_threads)
            self.island.restore_snapshot(incoming.snapshot)
            self._version = incoming.version
        # The search may have stopped while this call was queued behind other islands.
        while self.state.may_search:
            emigrants = self._run_slice(migrants)
            if time.monotonic() - self._last_snapshot_time > SNAPSHOT_SECONDS and self.island.is_runnable:
                return emigrants, self._create_snapshot()
            must_yield = self.handle.wake_event.is_set() or len(self.state.islands) > 1
            if emigrants is not None or must_yield or not self._has_work():
                return emigrants, None
            migrants = {}
        return None, None

    def _run_slice(self, migrants: MigrantsBySender) -> Solutions | None:
        """Absorb `migrants`, search for one time slice, and return the emigrants."""
        island, state = self.island, self.state
        if migrants:
            if island.config.topology.links is None:
                migrants = select_migrants(migrants, island.problem.objectives)
            island.absorb(Solutions.join(migrants.values()), state.clock.elapsed)
        if island.is_runnable:
            island.threads = state.thread_count
            try:
                island.runner.run_slice(state.clock.elapsed, is_cancelled=lambda: state.is_stopping)
            except BaseException:
                snapshot = self._create_snapshot()
                state.loop.call_soon_threadsafe(state.publish_snapshot, self.assignment_id, snapshot)
                raise
        return island.take_emigrants() if island.config.uses_queues else None

    def _create_snapshot(self) -> VersionedSnapshot | None:
        if self._version is None or not self.island.is_consistent:
            return None
        self._last_snapshot_time = time.monotonic()
        return VersionedSnapshot(self._version, self.island.create_snapshot())
