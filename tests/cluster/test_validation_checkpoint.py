import dataclasses
import json
import shutil
from pathlib import Path

import pytest

import dmeta
import dmeta_logic
from dmeta_logic.analysis.validation_checkpoint import ValidationCheckpoint

# Version 0.1.0 wrote it with OPTIONS, and was interrupted in the third fold.
SAMPLE = Path(__file__).parents[1] / "formats" / "v1" / "cross_validation.json"
OPTIONS = {"folds": 3, "algorithm": dmeta.AntColony(ants=8), "max_evaluations": 40, "threads": 1}


@pytest.fixture(scope="module")
def problem():
    return dmeta_logic.load("example")


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(SAMPLE, tmp_path))


def test_a_version_1_checkpoint_resumes(problem, path):
    stored = json.loads(path.read_text())["models"]
    assert [bits is None for bits in stored] == [False, False, True]
    resumed = dmeta_logic.cross_validate(problem, checkpoint=path, **OPTIONS)
    assert resumed.selected.values[:2].tolist() == stored[:2]
    assert resumed.identical(dmeta_logic.cross_validate(problem, seed=7, **OPTIONS))
    assert json.loads(path.read_text())["format_version"] == 2
    assert resumed.identical(dmeta_logic.cross_validate(problem, checkpoint=path, **OPTIONS))


@pytest.mark.parametrize("version", [1, 2])
def test_a_setting_added_later_must_have_its_earlier_value(problem, path, version):
    @dataclasses.dataclass(frozen=True)
    class AntColony(dmeta.AntColony):
        added: float = 2.0
        migrations = (*dmeta.AntColony.migrations, dmeta.Migration(added_settings={"added": 1.0}))

    def open_checkpoint(algorithm):
        return ValidationCheckpoint(path, problem, OPTIONS | {"runs": 1, "algorithm": algorithm}, None)

    if version == 2:
        open_checkpoint(OPTIONS["algorithm"]).save()
    assert open_checkpoint(AntColony(ants=8, added=1.0)).seed == 7
    for algorithm in (AntColony(ants=8), AntColony(ants=9, added=1.0)):
        with pytest.raises(dmeta.InputError, match="changed: algorithm"):
            open_checkpoint(algorithm)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "later release"),
        ({"models": [None]}, "not the checkpoint"),
        ({"models": [[True], None, None]}, "not the checkpoint"),
        ({"seed": "seven"}, "not the checkpoint"),
        ({"task": []}, "not the checkpoint"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_kept(problem, path, changes, message):
    path.write_text(text := json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(dmeta.InputError, match=message):
        dmeta_logic.cross_validate(problem, checkpoint=path, **OPTIONS)
    assert path.read_text() == text
