import pytest
import slow_simulator as slow

from dmeta_logic import LogicProblem, find_family
from dmeta_logic.analysis.family import rounds


@pytest.mark.parametrize("max_enumerated", [0, 24])
def test_a_cluster_finds_the_same_family(threaded_client, monkeypatch, max_enumerated):
    monkeypatch.setattr(rounds, "MAX_ENUMERATED_VARIABLES", max_enumerated)
    problem = LogicProblem(*slow.make_random_inputs(1, 7, 13))
    options = {"seed": 1, "threads": 1, "max_evaluations": 300, "synchronous": True}
    family = find_family(problem, 0.1, client=threaded_client, **options)
    logs = threaded_client.run(lambda dask_worker: repr(list(dask_worker.state.log)))
    assert any("dmeta-jobs" in log for log in logs.values())
    assert family.identical(find_family(problem, 0.1, **options))
