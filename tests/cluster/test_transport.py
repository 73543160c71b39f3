import asyncio

import numpy as np
import pytest

from dmeta.cluster import transport
from dmeta.cluster.messages import serialize_message
from dmeta.runtime.topology import Topology
from dmeta.solutions import Solutions


def make_migrants(value):
    return Solutions(np.zeros((1, 3), np.uint8), np.full((1, 1), float(value)), np.zeros(1))


@pytest.mark.parametrize("worker_count", [2, 16, 192])
def test_queue_traffic_stays_bounded_as_workers_grow(worker_count, monkeypatch):
    """Run one saturated worker on a simulated clock, and count its queue operations."""
    operation_counts, elapsed, sleep = {"put": 0, "get": 0}, {}, asyncio.sleep
    queues = transport.QueueTransport(Topology.parse("all", worker_count), 1, "0", lambda *_: None)

    class CountingQueue:
        async def put(self, message, timeout):
            operation_counts["put"] += 1
            queues.send_migrants(0, make_migrants(-operation_counts["put"]))

        async def get(self, batch=False):
            operation_counts["get"] += 1
            return [serialize_message({})] if batch else serialize_message({})

    async def open_queue(*_):
        return CountingQueue()

    async def advance_clock(seconds):
        task = asyncio.current_task()
        elapsed[task] = elapsed.get(task, 0) + seconds
        if elapsed[task] > 10:
            raise TimeoutError
        await sleep(0)

    async def run_loops():
        enabled = asyncio.Event()
        enabled.set()
        queues.set_routes([str(index) for index in range(worker_count)])
        queues.send_migrants(0, make_migrants(0))
        loops = queues._run_send_loop(None), queues._run_receive_loop(None, enabled)
        await asyncio.gather(*loops, return_exceptions=True)

    monkeypatch.setattr(transport, "open_queue", open_queue)
    monkeypatch.setattr(asyncio, "sleep", advance_clock)
    asyncio.run(run_loops())
    assert min(operation_counts.values()) >= 9
    assert worker_count * sum(operation_counts.values()) / 10 < 400


@pytest.mark.parametrize("topology", ["all", "ring"])
def test_an_island_that_moves_in_gets_the_latest_migrants(topology):
    delivered = []
    queues = transport.QueueTransport(
        Topology.parse(topology, 2),
        1,
        "local",
        lambda receiver, sender, _: delivered.append((receiver, sender)),
    )
    queues.set_routes(["local", "remote"])
    queues.send_migrants(0, make_migrants(0))
    assert not delivered
    queues.set_routes(["local", "local"])
    assert delivered == [(1, 0)]
