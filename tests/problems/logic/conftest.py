import json
from pathlib import Path

import pytest

import dmeta_logic
from dmeta_logic.io.sif import parse_sif
from dmeta_logic.io.spreadsheet import parse_table

SYNTHETIC = json.loads((Path(__file__).parent / "expected/synthetic.json").read_text())["problems"]
PUBLIC = ["ToyMMB", "ToyMMB_Feedback", "ToyMMB_T2", "ToyPB"]
PUBLIC += ["LiverDREAM", "LiverMSB2009", "ExtLiverPCB", "ExtLiverBMC2012"]


@pytest.fixture(
    scope="session", params=SYNTHETIC + PUBLIC, ids=lambda case: case if case in PUBLIC else case["name"]
)
def reference(request):
    """The CellNOptR results for one problem, with its `network` and `experiment` as dmeta reads them."""
    case = request.param
    if case in PUBLIC:
        directory = request.getfixturevalue("public_data") / "logic"
        case = json.loads((directory / f"expected/{case}.json").read_text())
        case["sif"] = (directory / "data" / case["name"] / "network.sif").read_text()
        case["midas"] = (directory / "data" / case["name"] / "data.csv").read_text()
    network = parse_sif(case["sif"])
    experiment = dmeta_logic.read_midas(parse_table(case["midas"]), network, raw=True)
    if "normalised_values" in case:
        experiment = dmeta_logic.normalise(experiment, dmeta_logic.Normalisation(cellnoptr=True))
    return {**case, "network": network, "experiment": experiment}
