import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import dmeta
from dmeta_logic import Experiment, Normalisation, cross_validate, load, normalise, read_midas
from dmeta_logic.cli.inputs import Inputs
from dmeta_logic.io.spreadsheet import parse_table

RAW = json.loads((Path(__file__).parents[1] / "expected/normalise.json").read_text())
SETTINGS = {"EC50Data": "ec50", "HillCoef": "hill", "EC50Noise": "noise", "changeTh": "change_threshold"}


@pytest.mark.parametrize("case", RAW["cases"], ids=lambda case: str(case["parameters"]))
def test_normalisation_equals_cellnoptrs(case):
    settings = Normalisation(
        cellnoptr=True, **{SETTINGS.get(name, name): value for name, value in case["parameters"].items()}
    )
    normalised = normalise(read_midas(parse_table(RAW["midas"]), raw=True), settings)
    assert_allclose(normalised.values, np.array(case["values"], dtype=float), rtol=0, atol=1e-12)


def make_experiment(*series):
    """Return an experiment with one readout and one time series per condition. The first is untreated."""
    values = np.array(series, float).T[..., None]
    stimulated = np.eye(len(series), dtype=bool)[:, 1:]
    stimuli = tuple(f"L{index}" for index in range(1, len(series)))
    return Experiment(stimuli, (), ("R",), tuple(range(len(values))), stimulated, stimulated[:, :0], values)


def normalise_series(*series, **settings):
    return normalise(make_experiment(*series), Normalisation(**settings)).values[..., 0].T


INTENSITIES = arrays(float, (3, 3), elements=st.floats(300, 3000) | st.floats(1e-3, 1e6) | st.just(0.0))


@given(
    INTENSITIES,
    arrays(float, (3, 3), elements=st.sampled_from([0.999, 1.001])),
    st.sampled_from(["time", "ctrl", "raw"]),
)
def test_noise_of_a_thousandth_moves_no_value_by_more_than_0_02(series, factors, mode):
    clean = normalise_series(*series, mode=mode)
    assert np.isfinite(clean).all()
    assert np.abs(normalise_series(*series * factors, mode=mode) - clean).max() <= 0.02


@given(INTENSITIES, st.floats(1e-6, 1e6))
def test_the_unit_of_measurement_has_no_effect(series, factor):
    assert_allclose(normalise_series(*series * factor), normalise_series(*series), atol=1e-9)


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        ([[1000, 1002, 999], [1000, 5000, 997]], [[0, 0, 0], [0, 1, 0]]),
        ([[1000, 1002], [1000, 200]], [[1, 1], [1, 0]]),
        ([[1000, 5000], [1000, 200], [1000, 1001]], [[0, 1], [1, 0], [0, 0]]),
        ([[1000, 5000], [1000, 50000]], [[0, 1], [0, 1]]),
        ([[0, 0], [0, 3], [0, 9000], [700, 0]], [[0, 0], [0, 0], [0, 1], [1, 0]]),
        ([[0, 0], [0, 0]], [[0, 0], [0, 0]]),
        ([[np.nan, 5000], [1000, 1000]], [[np.nan, np.nan], [0, 0]]),
    ],
    ids=["increase", "decrease", "both", "all respond", "zero baseline", "all zero", "missing baseline"],
)
def test_responses_reach_the_ends_of_the_range_and_noise_does_not(series, expected):
    assert_allclose(normalise_series(*series), expected, atol=0.02)


def test_data_without_a_response_stay_off_with_a_note():
    experiment = normalise(make_experiment([1000, 1002], [1000, 997]))
    assert experiment.values.max() < 1e-3
    assert "no readout responds" in experiment.notes[0]


def test_logarithms_need_log_base():
    assert_allclose(normalise_series([0, -2], [0, 3], log_base=2), normalise_series([8, 2], [8, 64]))
    with pytest.raises(dmeta.InputError, match="--log-base"):
        normalise_series([0, -2], [0, 3])


def test_normalisation_requires_a_reference():
    experiment = make_experiment([1, 1], [1, 2], [1, 3])
    with pytest.raises(dmeta.InputError, match="no baseline"):
        normalise(replace(experiment, has_baseline=False))
    with pytest.raises(dmeta.InputError, match="'L1' and 'L2' both have the fewest stimuli"):
        normalise(experiment.take(np.array([1, 2])), Normalisation(mode="ctrl"))
    inhibited = replace(experiment, inhibitors=("K",), inhibited=np.array([[False], [False], [True]]))
    with pytest.raises(dmeta.InputError, match=r"needs a control for 'L2 \+ Ki'"):
        normalise(inhibited, Normalisation(mode="ctrl"))


@pytest.fixture
def raw_files(tmp_path):
    (tmp_path / "network.sif").write_text("L 1 K\nK 1 R\n")
    (tmp_path / "data.csv").write_text(
        "TR:L,TR:Ki,DA:ALL,DV:R\n0,0,0,1000\n0,0,30,1002\n1,0,30,5000\n1,1,30,999\n"
    )
    return tmp_path / "network.sif", tmp_path / "data.csv"


def test_every_way_to_select_cellnoptrs_formula_gives_the_values_of_version_1(raw_files):
    problem = load(*raw_files, normalise=Normalisation(cellnoptr=True))
    assert problem.fingerprint() == "f942247511d8fe58d88f30dd8c5320688148adc328eabc909638866588f83326"
    assert Inputs(*raw_files, normalise_as_cellnoptr=True).load().fingerprint() == problem.fingerprint()
    for settings in (True, Normalisation(detection=1)):
        experiment = load(*raw_files, cellnoptr=True, normalise=settings).experiment
        assert_array_equal(experiment.values, problem.experiment.values)


def test_a_checkpoint_with_cellnoptrs_values_is_rejected_with_the_setting(raw_files, tmp_path):
    options = {"checkpoint": tmp_path / "run.npz", "max_evaluations": 10}
    dmeta.minimize(load(*raw_files, normalise=Normalisation(cellnoptr=True)), **options)
    with pytest.raises(dmeta.InputError, match=r"--normalise-as-cellnoptr.*Normalisation\(cellnoptr=True\)"):
        dmeta.minimize(load(*raw_files, normalise=True), **options)


def test_models_of_normalised_hepg2_data_predict_better_than_the_mean(public_data):
    directory = public_data / "logic/public/HepG2_raw"
    problem = load(directory / "network.sif", directory / "data.csv", normalise=True)
    outcome = cross_validate(problem, folds=3, seed=1, max_evaluations=20_000)
    assert outcome.error < 0.8 * outcome.null_error
