"""Failures that are simulated on workers in this process."""

import dask.config
import distributed
import pytest
from helpers import assert_same_search, make_qubo, wait_until

import dmeta
from dmeta.cluster import dask_compat

OPTIONS = {"islands": 2, "seed": 1, "synchronous": True, "max_evaluations": 600}


def pause_workers(client, addresses):
    """Do what Dask does to a worker that is near its memory limit."""
    client.run(
        lambda dask_worker: setattr(dask_worker, "status", distributed.Status.paused), workers=addresses
    )
    wait_until(lambda: all(client.cluster.scheduler.workers[a].status.name == "paused" for a in addresses))


def test_work_avoids_a_paused_worker(threaded_client):
    paused, running = threaded_client.nthreads()
    pause_workers(threaded_client, [paused])
    result = dmeta.minimize(make_qubo(), client=threaded_client, **OPTIONS)
    assert set(result.worker.values) == {running}
    assert_same_search(result, dmeta.minimize(make_qubo(), **OPTIONS))
    assert dmeta.study(make_qubo(), runs=3, client=threaded_client, **OPTIONS).finished.all()


def test_an_island_leaves_a_worker_that_pauses_before_it_starts(threaded_client):
    class PausingGenetic(dmeta.Genetic):
        def start(self, *arguments):
            for worker in distributed.Worker._instances:
                if worker.address == paused and worker.state.actors:
                    worker.loop.add_callback(setattr, worker, "status", distributed.Status.paused)
            return super().start(*arguments)

    paused, running = threaded_client.nthreads()
    result = dmeta.minimize(make_qubo(), PausingGenetic(), client=threaded_client, **OPTIONS)
    assert set(result.worker.values) == {running}
    assert result.recoveries.sum() == 0


def test_a_cluster_of_paused_workers_is_an_error(threaded_client):
    pause_workers(threaded_client, list(threaded_client.nthreads()))
    for function in (dmeta.minimize, dmeta.study):
        with (
            dask.config.set({"dmeta.worker-timeout": "1s"}),
            pytest.raises(dmeta.ClusterError, match=r"paused 2 worker\(s\) near their memory_limit"),
        ):
            function(make_qubo(), client=threaded_client)


def test_a_worker_that_cannot_reach_the_queues_is_an_error(threaded_client, monkeypatch):
    async def refuse_connection(*_, **__):
        raise ConnectionRefusedError("mock failure")

    monkeypatch.setattr(distributed.Client, "_start", refuse_connection)
    with pytest.raises(dmeta.ClusterError, match="migration queues: mock failure"):
        dmeta.minimize(make_qubo(), client=threaded_client, islands=2, max_seconds=300)


def test_the_rows_of_a_lost_remote_worker_are_evaluated_elsewhere(threaded_client, monkeypatch):
    calls, call_actor = [], dask_compat.call_actor

    async def fail_twice(*arguments):
        if "evaluate_task" in arguments:
            calls.append(arguments)
            if len(calls) in (1, 20):
                raise OSError("mock failure")
        return await call_actor(*arguments)

    monkeypatch.setattr(dask_compat, "call_actor", fail_twice)
    result = dmeta.minimize(
        make_qubo(0.01), client=threaded_client, seed=3, max_evaluations=200, synchronous=True
    )
    assert len(calls) > 20
    assert_same_search(result, dmeta.minimize(make_qubo(), seed=3, max_evaluations=200))


def test_a_run_uses_its_own_client_while_another_is_the_default(threaded_client):
    addresses = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(processes=False, n_workers=0, **addresses):
        result = dmeta.minimize(make_qubo(), client=threaded_client, **OPTIONS)
    assert set(result.worker.values) == set(threaded_client.nthreads())
