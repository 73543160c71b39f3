import itertools
import pickle

import numpy as np
import pytest

import dmeta
from dmeta_logic import Analysis, LogicProblem, TradeOffProblem, generate, load


def test_the_front_equals_enumeration():
    synthetic = generate(10, 14, 12, seed=2)
    problem = LogicProblem(synthetic.network, synthetic.experiment, forced={0: True})
    without_size = LogicProblem(synthetic.network, synthetic.experiment, forced={0: True}, size_penalty=0)
    x = np.array(list(itertools.product((0, 1), repeat=problem.space.size)))
    first, *others = (len(gate.literals) for gate in synthetic.network.gates)
    misfits, sizes = without_size.evaluate(x)[:, 0], first + x @ others
    minima = {size: misfits[sizes == size].min() for size in np.unique(sizes)}
    front = {
        size: f
        for size, f in minima.items()
        if all(minima[smaller] > f for smaller in minima if smaller < size)
    }

    trade_off = pickle.loads(pickle.dumps(TradeOffProblem(problem)))
    result = dmeta.minimize(trade_off, seed=1, threads=1, max_evaluations=20_000)
    table = trade_off.table(result)
    assert len(front) > 2
    assert dict(zip(table["inputs"], table["misfit"])) == front
    assert [problem.score(gates).total for gates in table["gates"]] == table["score"].tolist()
    with pytest.raises(dmeta.InputError, match="front of several sizes"):
        Analysis(problem, result)


def test_starts_range_from_a_trained_model_to_the_empty_one():
    problem = load("example")
    starts = TradeOffProblem(problem).starts(5, seed=1, threads=1)
    assert len(starts) == 5
    assert problem.score(starts[0]).total == dmeta.minimize(problem, seed=1, threads=1).f.item()
    assert (starts[1:] <= starts[:-1]).all()
    assert not starts[-1].any()


def test_a_problem_can_be_pickled_after_a_search():
    problem = load("example")
    result = dmeta.minimize(problem, seed=1, threads=1, max_evaluations=100)
    assert pickle.loads(pickle.dumps(problem)).evaluate(result.x) == result.f.values
