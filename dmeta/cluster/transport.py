"""Migrants pass in memory between the islands of one worker, and through queues between workers."""

import asyncio
import contextlib
import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from typing import Any

from distributed import Client, Queue

from dmeta.cluster.dask_compat import open_queue
from dmeta.cluster.messages import deserialize_message, serialize_message
from dmeta.errors import ClusterError
from dmeta.runtime.migration import MigrantsBySender, get_sort_key, select_migrants
from dmeta.runtime.topology import Topology
from dmeta.solutions import Solutions

QUEUE_SIZE = 64
MIN_INTERVAL_SECONDS = 0.025
# A scheduler serves about 1,500 queue operations per second. All workers together stay under this rate.
OPERATIONS_PER_SECOND = 360


async def release_blocked_get(queue: Queue) -> None:
    """Complete an abandoned `get`, which would otherwise stay on the scheduler indefinitely."""
    with contextlib.suppress(OSError, KeyError):
        async with asyncio.timeout(1):
            if not await queue.qsize():
                await queue.put(serialize_message({}), timeout=0)


class QueueTransport:
    """Runs on the worker's event loop, so the search never waits for it.

    Only the latest migrants of each sender are kept. With one objective and all-to-all exchange, a migrant
    is sent only if it beats all those seen here, and workers relay it: it reaches W workers in log W steps.
    """

    def __init__(
        self,
        topology: Topology,
        objective_count: int,
        queue_name: str,
        deliver: Callable[[int, int, Solutions], None],
    ) -> None:
        self.topology, self.objective_count = topology, objective_count
        self.queue_name, self.deliver = queue_name, deliver
        self._is_gossip = topology.links is None and objective_count == 1
        self._routes: list[str | None] = [None] * topology.island_count
        self._peers: list[str] = []  # the queue names of the other workers
        self._best_rank = (math.inf, math.inf)
        self._latest_migrants: MigrantsBySender = {}
        self._send_buffers: dict[str, MigrantsBySender] = defaultdict(dict)  # by peer, oldest first
        self._has_buffered = asyncio.Event()
        self._queues: dict[str, Queue] = {}

    def set_routes(self, routes: list[str | None]) -> None:
        """Set the queue name of each island. Islands that moved get the latest migrants again."""
        changed = {new for old, new in zip(self._routes, routes) if new != old}
        self._routes = routes
        self._peers = list({name for name in routes if name is not None} - {self.queue_name})
        random.Random().shuffle(self._peers)
        for name in self._send_buffers.keys() - set(self._peers):
            del self._send_buffers[name]
        for sender, migrants in self._latest_migrants.items():
            if self.queue_name in changed:
                self._deliver_locally(sender, migrants)
            self._buffer_migrants(sender, migrants, changed)

    def send_migrants(self, sender: int, migrants: Solutions) -> None:
        """Send the emigrants of an island on this worker."""
        self._deliver_locally(sender, migrants)
        if self._update_latest(sender, migrants):
            self._buffer_migrants(sender, migrants, set(self._peers))

    def _receive_migrants(self, migrants_by_sender: MigrantsBySender) -> None:
        for sender, migrants in migrants_by_sender.items():
            self._deliver_locally(sender, migrants)
            if self._is_gossip and self._update_latest(sender, migrants):
                self._buffer_migrants(sender, migrants, set(self._peers) - {self._routes[sender]})

    def _update_latest(self, sender: int, migrants: Solutions) -> bool:
        """Store `migrants` and return True if other workers should get them."""
        if self._is_gossip:
            if get_sort_key(migrants) >= self._best_rank:
                return False
            self._best_rank = get_sort_key(migrants)
            self._latest_migrants.clear()
        self._latest_migrants[sender] = migrants
        return True

    def _deliver_locally(self, sender: int, migrants: Solutions) -> None:
        for receiver in self.topology.get_receivers(sender):
            if self._routes[receiver] == self.queue_name:
                self.deliver(receiver, sender, migrants)

    def _buffer_migrants(self, sender: int, migrants: Solutions, candidates: Set[str | None]) -> None:
        destinations = candidates & {
            self._routes[receiver] for receiver in self.topology.get_receivers(sender)
        }
        for peer in filter(destinations.__contains__, self._peers):
            self._send_buffers[peer].pop(sender, None)
            self._send_buffers[peer][sender] = migrants
            self._has_buffered.set()

    async def run_exchange(self, worker: Any, enabled: asyncio.Event) -> None:
        """Exchange while `enabled` is set, until cancelled. Raise ClusterError if the connection fails."""
        # The worker's shared client would outlive the run, and log errors when the scheduler closes.
        # name="worker" selects the worker's TLS key.
        options = {"name": "worker", "security": worker.security, "set_as_default": False, "timeout": "60s"}
        client = Client(worker.scheduler.address, asynchronous=True, **options)
        connecting = asyncio.ensure_future(client)
        try:
            await asyncio.wait([connecting])  # cancelling this wait leaves `connecting` running
            if error := connecting.exception():
                raise ClusterError(
                    f"The worker {worker.address} cannot connect to the scheduler's migration queues: {error}"
                )
            await asyncio.gather(self._run_send_loop(client), self._run_receive_loop(client, enabled))
        finally:
            # The cancelled calls leave reference cycles through this object. They must not reach the problem.
            self.deliver = lambda receiver, sender, migrants: None
            with contextlib.suppress(OSError):
                await connecting  # a client cannot be closed while it connects
                if self.queue_name in self._queues:
                    await release_blocked_get(self._queues[self.queue_name])
                for queue in self._queues.values():
                    queue.close()
                await client.close()

    async def _get_queue(self, name: str, client: Any) -> Queue:
        if name not in self._queues:
            self._queues[name] = await open_queue(name, client, QUEUE_SIZE)
        return self._queues[name]

    async def _wait_interval(self) -> None:
        await asyncio.sleep(max(MIN_INTERVAL_SECONDS, 2 * (len(self._peers) + 1) / OPERATIONS_PER_SECOND))

    async def _run_send_loop(self, client: Any) -> None:
        while True:
            await self._has_buffered.wait()
            if not self._send_buffers:
                self._has_buffered.clear()
                continue
            peer = next(iter(self._send_buffers))
            migrants = self._send_buffers.pop(peer)
            if self.topology.links is None:
                migrants = select_migrants(migrants, self.objective_count)
            # A full queue or a lost scheduler drops these migrants; the search continues.
            with contextlib.suppress(OSError, KeyError):
                await (await self._get_queue(peer, client)).put(serialize_message(migrants), timeout=0)
            await self._wait_interval()

    async def _run_receive_loop(self, client: Any, enabled: asyncio.Event) -> None:
        """Drain the queue while messages arrive. Once it is empty, block on it instead of polling."""
        messages: Sequence[bytes] = ()
        while True:
            await self._wait_interval()
            await enabled.wait()
            if not self._peers:
                continue
            with contextlib.suppress(OSError, KeyError):
                queue = await self._get_queue(self.queue_name, client)
                messages = await queue.get(batch=True) if messages else [await queue.get()]
                for message in messages:
                    self._receive_migrants(deserialize_message(message))
