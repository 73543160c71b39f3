import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import dmeta
from dmeta import plot

pytestmark = pytest.mark.filterwarnings("error")
NAMES = [r"$\broken{$", "_second"]


@pytest.fixture(autouse=True)
def render_figures():
    yield
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO(), dpi=30)
    plt.close("all")


@pytest.fixture
def study():
    runs, records = ("algorithm", "run"), ("algorithm", "run", "record")
    f = np.array([[[9, 1], [8, 2], [7, 3]], [[900, 4], [800, 5], [700, np.nan]]])
    variables = {
        "seconds": (runs, [[1, 2, 3], [4, 8, 8]]),
        "hit": (runs, [[True, True, True], [True, False, False]]),
        "history_f": (records, f),
        "history_evaluations": (records, f * 0 + [1, 100]),
    }
    return xr.Dataset(variables, {"algorithm": NAMES})


def get_legend_labels(ax):
    return [text.get_text().replace(r"\$", "$") for text in ax.get_legend().get_texts()]


def test_convergence_draws_medians(study):
    ax = plot.convergence(study)
    assert [line.get_ydata()[[0, -1]].tolist() for line in ax.lines] == [[8, 2], [800, 5]]
    assert get_legend_labels(ax) == NAMES
    assert ax.get_yscale() == "log"


def test_tied_runs_are_drawn(study):
    tied = study.assign(seconds=study.seconds * 0 + 1, history_f=study.history_f * 0)
    assert plot.convergence(tied, optimum=0).lines[0].get_ydata()[-1] == 0
    assert plot.hit_probability(tied).lines[0].get_ydata()[-1] == 1
    assert set(plot.run_times(tied).lines[0].get_ydata()) == {1}
    assert "p = 1;" in plot.ranks(tied.seconds).get_title()
    with pytest.raises(dmeta.InputError, match="finite objective value"):
        plot.convergence(tied.assign(history_f=tied.history_f + np.inf))


def test_convergence_of_a_single_result():
    ones = dmeta.Problem(lambda x: -x.sum(), dmeta.Binary(20))
    result = dmeta.minimize(ones, dmeta.AntColony(), seed=1, target=-20, threads=1)
    assert plot.convergence(result).lines[0].get_ydata()[-1] == -20
    assert plot.convergence(result, optimum=-20).lines[0].get_ydata()[-1] == 0


def test_hit_probability_ends_where_the_runs_did(study):
    certain, censored = plot.hit_probability(study).lines
    assert certain.get_ydata()[-1] == 1
    assert censored.get_xydata()[-1] == pytest.approx([8, 1 / 3])


def test_run_times_mark_the_misses(study):
    ax = plot.run_times(study)
    assert [y for line in ax.lines if line.get_marker() == "^" for y in line.get_ydata()] == [8, 8]


def test_heat_map_writes_each_cell_on_the_given_axes():
    _, ax = plt.subplots()
    rates = xr.DataArray([[0.1, 0.25], [1, np.nan]], coords={"islands": [1, 8], "threads": NAMES})
    assert plot.heat_map(rates, ".0%", ax=ax) is ax
    cells = {text.get_position(): text.get_text() for text in ax.texts}
    assert cells == {(0.5, 0.5): "10%", (1.5, 0.5): "25%", (0.5, 1.5): "100%"}
    with pytest.raises(dmeta.InputError, match="two dimensions"):
        plot.heat_map(rates.expand_dims(problem=2))


def test_ranks_join_only_those_that_do_not_differ():
    table = xr.DataArray(
        [[9, 1, 2], [9, 2, 1]] * 10, dims=("run", "algorithm"), coords={"algorithm": ["worst", *NAMES]}
    )
    ax = plot.ranks(table)
    assert ax.get_yticklabels()[-1].get_text() == "worst"
    (bar,) = ax.collections[1:]
    assert bar.get_segments()[0][:, 1].round().tolist() == [0, 1]


@pytest.mark.parametrize("objectives", [2, 3, 5])
def test_front_drops_padding(objectives):
    points = np.random.default_rng(0).random((6, objectives))
    ax = plot.front(np.vstack([points, np.full(objectives, np.nan)]), reference=points[:2])
    drawn = [len(line.get_xdata()) for line in ax.lines] + [len(c.get_segments()) for c in ax.collections]
    assert drawn == [2, 6]
    assert get_legend_labels(ax) == ["reference front", "found"]
