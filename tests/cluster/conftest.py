import threading

import distributed
import pytest
from helpers import wait_until

import dmeta
from dmeta.cluster.dask_compat import get_actors


@pytest.fixture(scope="module")
def shared_client():
    with dmeta.local_cluster(2, threads=1) as client:
        yield client


@pytest.fixture
def client(shared_client):
    """The module's local cluster, on which a test must leave no actor, thread, task or queue."""
    addresses = shared_client.nthreads()
    yield shared_client

    def list_leftovers(dask_worker):
        threads = [thread.name for thread in threading.enumerate() if "dmeta" in thread.name]
        return [*get_actors(dask_worker), *threads]

    scheduler = shared_client.cluster.scheduler
    wait_until(lambda: not any(shared_client.run(list_leftovers).values()), 30)
    wait_until(lambda: not scheduler.extensions["queues"].queues and not scheduler.tasks, 30)
    wait_until(lambda: "queue_get" not in scheduler._comms.values(), 30)
    assert shared_client.nthreads() == addresses


@pytest.fixture
def threaded_client():
    """Two workers in this process, which a test can mock. The client is not Dask's default."""
    addresses = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": 0, "processes": False}
    with (
        distributed.LocalCluster(scheduler_kwargs={"dashboard": False}, **addresses, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client
