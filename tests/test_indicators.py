import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from dmeta import InputError, indicators

CASES = json.loads((Path(__file__).parent / "support" / "moea_expected.json").read_text())["indicators"]
DIMENSIONS = ("solution", "objective")
CORNERS = [[0, 1], [1, 0]]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_values_match_moocore_and_jmetal(case):
    front, reference, raw, jmetal = (case[k] for k in ("front", "reference_front", "moocore_raw", "jmetal"))
    assert indicators.hypervolume(front, raw["reference_point"]).item() == pytest.approx(raw["hypervolume"])
    expected = {
        indicators.igd: raw["igd"],
        indicators.epsilon_additive: jmetal["epsilon_additive"],
        indicators.hypervolume_jmetal: jmetal["hypervolume"],
        indicators.igd_jmetal: jmetal["igd"],
        indicators.spread: jmetal["spread"],
        indicators.generalised_spread: jmetal["generalised_spread"],
    }
    for indicator, value in expected.items():
        if value is not None:
            assert indicator(front[::-1], reference).item() == pytest.approx(value, abs=1e-12), indicator


def test_runs_are_scored_one_by_one_without_padding_or_infeasible_rows():
    f = [[[1, 2], [2, 1]], [[1, 1], [np.nan, np.nan]], [[0, 0], [np.nan, np.nan]]]
    study = xr.Dataset(
        {
            "f": (("run", *DIMENSIONS), f),
            "violation": (("run", "solution"), [[0, 0], [0, np.nan], [1, np.nan]]),
        },
        coords={"run": [7, 8, 9], "objective": ["cost", "mass"]},
    )
    volumes = indicators.hypervolume(study, 3)
    assert volumes.to_series().to_dict() == {7: 3.0, 8: 4.0, 9: 0.0}
    pooled = indicators.reference_front(study, [[0, 5], [0, 5]])
    assert pooled.values.tolist() == [[0, 5], [1, 1]]
    assert pooled["objective"].values.tolist() == ["cost", "mass"]
    assert indicators.igd(study, [[1, 1]]).values.tolist() == [1.0, 0.0, np.inf]


def test_objectives_are_matched_by_name():
    front = xr.DataArray([[1.0, 20.0]], dims=DIMENSIONS, coords={"objective": ["cost", "mass"]})
    assert indicators.igd(front, front.sel(objective=["mass", "cost"]).T) == 0


def test_coincident_points_have_the_worst_spread():
    assert indicators.spread([[0.5, 0.5]] * 3, CORNERS) == 1
    assert indicators.generalised_spread([[0.5, 0.5]] * 3, CORNERS) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: indicators.hypervolume(CORNERS, [1, 1, 1]), "each of the 2 objectives"),
        (lambda: indicators.hypervolume(CORNERS, CORNERS), "use hypervolume_jmetal"),
        (lambda: indicators.igd(CORNERS, np.eye(3)), "2 objectives and another has 3"),
        (lambda: indicators.igd([1, 2], CORNERS), "one row of numbers per solution"),
        (lambda: indicators.igd(CORNERS, [[np.nan, 1]]), "no feasible, finite point"),
        (lambda: indicators.spread(np.eye(3), np.eye(3)), "Use generalised_spread"),
        (lambda: indicators.igd_jmetal(CORNERS, [[0, 1], [1, 1]]), "zero in objective 2"),
    ],
)
def test_invalid_input_is_named_in_the_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
