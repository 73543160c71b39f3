from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dmeta
from dmeta.cluster import placement
from dmeta.cluster.placement import JobRequirements, WorkerResources
from dmeta.cluster.retry import HeartbeatMonitor, RetryPolicy


@given(st.lists(st.sampled_from([None, "a", "b", "c", "d"]), max_size=30))
def test_assigning_and_moving_balances_any_placement(locations):
    current, workers = {i: worker for i, worker in enumerate(locations) if worker}, list("abcd")
    assigned = placement.assign_islands(len(locations), current, workers)
    assert assigned.keys() == set(range(len(locations))) - current.keys()
    current |= assigned
    for _ in locations:
        for index in placement.select_islands_to_move(current, workers):
            del current[index]
        current |= placement.assign_islands(len(locations), current, workers)
    loads = [Counter(current.values())[worker] for worker in workers]
    assert sum(loads) == len(locations)
    assert max(loads) - min(loads) <= 1
    assert placement.select_islands_to_move(current, workers) == []


def test_no_more_islands_move_than_necessary():
    assert len(placement.select_islands_to_move(dict.fromkeys(range(7), "a"), ["a", "b", "c"])) == 4
    assert placement.select_islands_to_move({0: "paused", 1: "paused", 2: "paused"}, ["a"]) == []
    assert placement.assign_islands(3, {}, []) == {}


def test_workers_of_one_slurm_task_divide_its_cpus():
    worker = WorkerResources("node", frozenset(), 1, ("job", "0"), 12)
    assert placement.compute_thread_count(worker, [worker, worker._replace(host="other")]) == 12
    assert placement.compute_thread_count(worker, [worker, worker, None]) == 4
    assert placement.compute_thread_count(worker._replace(slurm_cpu_count=0, thread_count=3), [worker]) == 3


SHARED, EXCLUSIVE = JobRequirements(1, False), JobRequirements(1, True)


@pytest.mark.parametrize(
    ("job", "running", "expected"),
    [
        (JobRequirements(9, True), [], True),
        (SHARED, [("a", SHARED)], True),
        (SHARED, [("a", SHARED)] * 2, False),
        (SHARED, [("a", EXCLUSIVE)], False),
        (EXCLUSIVE, [("a", SHARED)], False),
        (EXCLUSIVE, [("b", SHARED)], True),
        (EXCLUSIVE, [("b", SHARED)] * 2, False),
        (SHARED, [("b", SHARED)] * 2, True),
        (SHARED, [("b", JobRequirements(2, True))], False),
        (EXCLUSIVE, [("remote", SHARED)] * 2, True),
    ],
)
def test_an_exclusive_job_shares_neither_worker_nor_cpus(job, running, expected):
    worker = WorkerResources("node", frozenset({0, 1}), 2)
    resources = {"a": worker, "b": worker, "remote": worker._replace(host="other")}
    assert placement.has_capacity("a", job, running, resources) == expected


def test_work_is_retried_three_times():
    policy = RetryPolicy()
    for key in ["first", "second"] * 3:
        policy.record_loss(key, "The job")
    with pytest.raises(dmeta.ClusterError, match="The job lost its worker 4 times"):
        policy.record_loss("first", "The job")


def test_the_heartbeat_timeout_doubles_when_a_worker_recovers():
    monitor = HeartbeatMonitor(10)
    monitor.record_heartbeat("a", now=0, interval=1)
    assert [monitor.is_responsive("a", now) for now in (10.5, 11.5)] == [True, False]
    monitor.record_heartbeat("a", now=15)
    assert [monitor.is_responsive("a", now) for now in (34, 36)] == [True, False]
