"""Shared by the paper scripts: command-line options, cluster creation and table output."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

import dmeta


@contextlib.contextmanager
def open_session(
    description: str | None, add_options: Callable[[argparse.ArgumentParser], Any] = lambda parser: None
) -> Iterator[tuple[argparse.Namespace, Any]]:
    """Parse the command line. Yield the options and a Dask client, or None for an in-process run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--full", action="store_true", help="the paper's size, not the quick one")
    parser.add_argument("--runs", type=int, help="runs of each configuration")
    parser.add_argument("--output", type=Path, default=Path("results"), help="output directory")
    parser.add_argument("--threads", type=int, help="CPUs for each worker, or for this process")
    parser.add_argument("--interface", help="with --mpi or --slurm, the network interface")
    cluster_options = parser.add_mutually_exclusive_group()
    cluster_options.add_argument("--workers", type=int, help="start a local cluster of this size")
    cluster_options.add_argument("--mpi", action="store_true", help="make a cluster of mpiexec's ranks")
    cluster_options.add_argument("--slurm", type=int, metavar="JOBS", help="submit this many Slurm jobs")
    add_options(parser)
    options = parser.parse_args()
    options.output /= Path(parser.prog).stem + ("-full" if options.full else "-quick")
    try:
        with _create_cluster(options) as client:
            options.output.mkdir(parents=True, exist_ok=True)
            yield options, client
    except dmeta.DmetaError as error:
        sys.exit(f"Error: {error}")
    print(f"\nResults are in {options.output}.")


def _create_cluster(options: argparse.Namespace) -> contextlib.AbstractContextManager[Any]:
    if options.mpi:
        return dmeta.mpi_cluster(options.interface, options.threads)
    if options.slurm is not None:
        cpus = options.threads or 1
        return dmeta.slurm_cluster(options.slurm, cpus, interface=options.interface, walltime="12:00:00")
    if options.workers is not None:
        return dmeta.local_cluster(options.workers, options.threads)
    return contextlib.nullcontext()


def require_complete(study: xr.Dataset) -> xr.Dataset:
    """Return `study`, or exit if any of its runs failed or did not finish."""
    if not (study["finished"] & ~study["failed"]).all():
        sys.exit("Some runs failed or did not finish. Run the script again to resume.")
    return study


def write_table(title: str, table: pd.DataFrame, path: Path) -> None:
    table.to_csv(path)
    print(f"\n{title}\n{table.to_string(float_format='{:.5g}'.format, na_rep='')}")
