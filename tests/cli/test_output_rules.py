"""The `--output` rules, on a minimal application command."""

import errno
import json
import shutil
from pathlib import Path

import pytest

import dmeta
from dmeta.cli import Search, command_group, searching
from dmeta.cli.status import show_status
from dmeta.files import claiming

REPORT = Path("run/report.txt")
with_and_without_runs = pytest.mark.parametrize("runs", ["", "--runs 2"])


@pytest.fixture
def run_search(monkeypatch, tmp_path):
    """Return a function that runs the command and returns its evaluation count."""
    monkeypatch.chdir(tmp_path)

    def run(options, error=None):
        calls, app = [], command_group("")

        def count_bits(x):
            calls.append(1)
            return x.sum()

        @app.command()
        @searching(writes=("optional.txt", "table.txt", REPORT.name))
        def fit(search: Search):
            result = search.run(dmeta.Problem(count_bits, dmeta.Binary(40), cache=False))
            with search.defer_write_errors():
                Path("run/table.txt").touch()
                if error is not None:
                    raise error
                REPORT.write_text(str(int(result.evaluations.sum())))
            search.report(result, {}, "")

        app(f"--output run --json --max-evaluations 50 {options}".split(), standalone_mode=False)
        return len(calls)

    return run


@with_and_without_runs
def test_the_same_command_finishes_after_a_kill_between_search_and_report(run_search, runs):
    run_search(runs)
    with pytest.raises(SystemExit):  # leaves the report of the smaller search
        run_search(f"{runs} --overwrite --max-evaluations 80", SystemExit())
    assert run_search(f"{runs} --max-evaluations 80") <= 2
    assert REPORT.read_text() == ("160" if runs else "80")


@pytest.mark.parametrize("missing", ["table.txt", "report.txt", "result.nc"])
def test_only_incomplete_results_are_written_again(run_search, missing):
    run_search("")
    with pytest.raises(dmeta.InputError, match="--overwrite"):
        run_search("")
    Path("run", missing).unlink()
    assert run_search("") <= 2
    assert Path("run", missing).exists()


def test_a_directory_without_a_manifest_is_complete_if_it_has_the_last_file(run_search):
    run_search("")
    Path("run/.result.nc.manifest").unlink()
    with pytest.raises(dmeta.InputError, match="--overwrite"):
        run_search("")
    REPORT.unlink()
    assert run_search("") <= 2


def test_another_checkpoint_does_not_replace_results(run_search):
    run_search("")
    shutil.copy("run/checkpoint.npz", "other.npz")
    with pytest.raises(dmeta.InputError, match="--overwrite"):
        run_search("--checkpoint other.npz --max-evaluations 80")


def test_overwrite_keeps_a_locked_study(run_search, capsys):
    run_search("--runs 2")
    with claiming(Path("run/study.nc")), pytest.raises(dmeta.InputError, match="Another run"):
        run_search("--runs 2 --overwrite")
    show_status(Path("run"))
    assert "2 of 2 finished" in capsys.readouterr().out


@with_and_without_runs
def test_a_full_disk_prints_the_result_and_the_same_command_finishes(run_search, runs, capsys, monkeypatch):
    error, write_bytes = OSError(errno.ENOSPC, "No space left on device"), Path.write_bytes

    def fill_disk_after_first_study_write(path, content):
        if "study.nc" not in path.name or Path("run/study.nc").exists():
            raise error
        write_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_disk_after_first_study_write)
        with pytest.raises((OSError, dmeta.DmetaError), match=r"run/(result|study)\.nc"):
            run_search(runs, error)
    assert json.loads(capsys.readouterr().out)["evaluations"] == (100 if runs else 50)
    assert run_search(runs) <= 2
    assert REPORT.exists()
