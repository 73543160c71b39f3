import json
import subprocess
import sys
from pathlib import Path

import pytest
import xarray

from dmeta.cli.main import main
from dmeta.files import claiming


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["dmeta", *line.split()])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code or 0, *capsys.readouterr()

    return run


TRAIN = "logic train example --threads 1 --json"


def test_help_imports_no_numerical_library():
    code = (
        "import sys\nfrom dmeta.cli.main import main\nsys.argv[1:] = ['--help']\n"
        "try: main()\nfinally: print(*{'numpy', 'numba', 'dask', 'xarray'} & set(sys.modules), end='|')"
    )
    help_text = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert all(command in help_text for command in ("logic", "circuit", "automaton", "status"))
    assert help_text.endswith("\n|")


def test_a_run_in_process_imports_no_dask():
    code = "import sys, dmeta; dmeta.minimize(dmeta.Problem(sum, dmeta.Binary(3)))"
    code += "; print('distributed' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_output_is_kept_continued_or_overwritten_only_as_asked(run_command, tmp_path):
    line = f"{TRAIN} --output run --set local_search=false --set ants=10 --max-evaluations"
    first = json.loads(run_command(f"{line} 500")[1])
    before = (tmp_path / "run" / "result.nc").read_bytes()
    code, _, message = run_command(f"{line} 500")
    assert (code, "--overwrite" in message) == (2, True)
    assert (tmp_path / "run" / "result.nc").read_bytes() == before
    longer = json.loads(run_command(f"{line} 900")[1])
    assert (longer["seed"], longer["evaluations"]) == (first["seed"], 900)
    assert xarray.load_dataset(tmp_path / "run" / "result.nc").iterations.item() == 90
    status = json.loads(run_command("status run --json")[1])
    assert (status["f"], status["evaluations"]) == ([pytest.approx(longer["score"])], 900)
    assert "stopped (max_evaluations)" in run_command("status run")[1]
    assert run_command(f"{line} 0 --overwrite")[0] == 2
    assert json.loads(run_command("status run --json")[1])["evaluations"] == 900
    assert json.loads(run_command(f"{line} 100 --overwrite")[1])["seed"] != first["seed"]


def test_runs_make_a_study(run_command):
    summary = json.loads(run_command(f"{TRAIN} --runs 3 --max-evaluations 400 --checkpoint s.nc")[1])
    assert summary["score"] == pytest.approx(min(summary["best_by_run"]))
    assert xarray.load_dataset("s.nc").best.values.ravel().tolist() == summary["best_by_run"]
    status = json.loads(run_command("status s.nc --json")[1])
    assert (status["finished"], list(status["best"].values())) == (3, [min(summary["best_by_run"])])


def test_overwrite_deletes_neither_another_commands_files_nor_locked_ones(run_command):
    options = "example --threads 1 --max-evaluations 200 --output run"
    assert run_command(f"logic train {options}")[0] == 0
    checkpoint = Path("run/checkpoint.npz")
    expected = checkpoint.read_bytes()
    assert run_command(f"logic cross-validate {options} --folds 2")[0] == 0
    assert run_command(f"logic cross-validate {options} --folds 2")[0] == 2
    assert run_command(f"logic cross-validate {options} --folds 2 --overwrite")[0] == 0
    with claiming(checkpoint):
        assert "Another run" in run_command(f"logic train {options} --overwrite")[2]
    assert checkpoint.read_bytes() == expected


def test_the_readme_job_runs_two_colonies_on_two_workers():
    command = [sys.executable, "-m", "dmeta", "logic", "train", "example", "--workers", "2", "--json"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(process.stdout)["islands"] == 2
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--algorithm genetc", "Did you mean 'genetic'"),
        ("--algorithm NSGA-2", "objectives >= 2"),
        ("--set antz=3", "Did you mean 'ants'"),
        ("--set ants=many", "whole number"),
        ("--set local_search=maybe", "true or false"),
        ("--workers 2 --mpi", "at most one"),
        ("--workers 0", "--workers"),
        ("--runs 0", "--runs"),
        ("--islands 0", "islands"),
        ("--max-seconds -1", "max_seconds"),
        ("--topology rign", "Did you mean 'ring'"),
        ("--scheduler missing.json", "Cannot reach"),
        ("--output /dev/null/run", "Cannot write"),
    ],
)
def test_invalid_options_print_one_error_line(run_command, options, message):
    code, out, err = run_command(f"{TRAIN} {options}")
    assert (code != 0, out) == (True, "")
    assert message in err
    assert err.count("\n") == 1
