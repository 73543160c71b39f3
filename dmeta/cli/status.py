"""`dmeta status`: summarise a checkpoint or a study store."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from dmeta.cli.output import CHECKPOINT_FILE, STUDY_FILE, JsonOption, emit
from dmeta.errors import InputError


def show_status(
    path: Annotated[Path, typer.Argument(help="A checkpoint, a study store, or an --output directory.")],
    json: JsonOption = False,
) -> None:
    """Show the progress of a run or a study."""
    if path.is_dir():
        candidates = [path / name for name in (CHECKPOINT_FILE, STUDY_FILE) if (path / name).exists()]
        if not candidates:
            raise InputError(f"{path} contains neither {CHECKPOINT_FILE} nor {STUDY_FILE}.")
        path = max(candidates, key=lambda candidate: candidate.stat().st_mtime)
    try:
        with path.open("rb") as file:
            is_study = file.read(4) == b"\x89HDF"
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    status, lines = _describe_study(path) if is_study else _describe_checkpoint(path)
    emit(status, "\n".join(lines), json)


def _describe_checkpoint(path: Path) -> tuple[dict[str, Any], list[str]]:
    from dmeta.storage.checkpoint import read_header

    header = read_header(path)
    status = {name: header[name] for name in ("problem", "seed", "seconds")} | header["status"]
    status |= {name: sum(status[name]) for name in ("evaluations", "iterations", "recoveries")}
    status["islands"] = len(header["settings"]["algorithms"])
    algorithms = ", ".join(dict.fromkeys(entry["name"] for entry in header["settings"]["algorithms"]))
    state = f"stopped ({status['stop_reason']})" if status["stop_reason"] else "running, or killed"
    best = "none yet" if status["f"] is None else ", ".join(f"{value:.10g}" for value in status["f"])
    if status["violation"]:
        best += f" (infeasible: violation {status['violation']:g})"
    return status, [
        f"{status['problem']}: {algorithms} on {status['islands']} island(s), seed {status['seed']}",
        f"State:       {state}; saved {time.time() - status['saved_at']:.0f} s ago",
        f"Searched:    {status['evaluations']:,} evaluations in {status['seconds']:.1f} s",
        f"Best so far: {best}",
        *_describe_usage(status),
        f"Recoveries:  {status['recoveries']}",
    ]


def _describe_usage(status: dict[str, Any]) -> list[str]:
    if None in (status[name] for name in ("failures", "utilisation", "workers", "pending")):
        return []
    return [
        f"Failures:    {status['failures']:,} ({status['failures'] / max(status['evaluations'], 1):.1%})",
        f"Utilisation: {status['utilisation']:.0%} of {status['workers']} worker(s); "
        f"{status['pending']} evaluation(s) pending",
    ]


def _describe_study(path: Path) -> tuple[dict[str, Any], list[str]]:
    import xarray

    from dmeta.stats.runs import get_score_signs
    from dmeta.storage.study import get_journal_path, read_journal, read_study
    from dmeta.studies.table import Table

    records = list(read_journal(path))  # first, because a running study moves them into the store
    stored = read_study(path)
    table = Table({name: [] for name in map(str, stored["finished"].dims)}, stored)
    table.replay_records(records)
    study = table.to_dataset()
    signs = get_score_signs(stored) * xarray.ones_like(stored["problem"], float)
    best = (study["best"] * signs).to_series().groupby("problem", sort=False).min() * signs.to_series()
    status = {
        "problems": study["problem"].values,
        "algorithms": study["algorithm"].values,
        "seed": stored.attrs["seed"],
        "runs": study["finished"].size,
        **{name: int(study[name].sum()) for name in ("finished", "failed", "evaluations")},
        "seconds": float(study["seconds"].sum()),
        "best": best.to_dict(),
        "saved_at": max(file.stat().st_mtime for file in (path, get_journal_path(path)) if file.exists()),
    }
    return status, [
        f"{', '.join(status['problems'])}: study of {', '.join(status['algorithms'])}, seed {status['seed']}",
        f"Runs:        {status['finished']:,} of {status['runs']:,} finished, {status['failed']:,} failed; "
        f"saved {time.time() - status['saved_at']:.0f} s ago",
        f"Searched:    {status['evaluations']:,} evaluations in {status['seconds']:.1f} s",
        *(f"Best so far: {value:.10g} ({problem})" for problem, value in best.dropna().items()),
    ]
