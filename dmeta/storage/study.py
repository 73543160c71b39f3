"""The study format: a netCDF file, and a journal of the runs that ended after it was last written."""

import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray

from dmeta.errors import InputError
from dmeta.files import write_netcdf
from dmeta.schema import to_json_value

FORMAT_VERSION = 2
MIN_WRITE_INTERVAL_SECONDS = 10.0
MAX_WRITE_TIME_FRACTION = 0.02

log = logging.getLogger("dmeta")

#: A label for each dimension of a study's grid.
type Cell = dict[str, Any]


class Record(NamedTuple):
    """The result of one run."""

    cell: Cell
    variables: dict[str, tuple[tuple[str, ...], Any]]  # dimensions and values, by name


class StoreWriteError(InputError):
    """The netCDF file of a study could not be written."""


def get_journal_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.journal")


def read_study(path: Path) -> xarray.Dataset:
    """Read the netCDF file. Raise InputError if it is damaged, is no study or has a later format."""
    try:
        stored = xarray.load_dataset(path, engine="h5netcdf")
        if stored.attrs["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a later version of dmeta; upgrade to read it.")
        design = json.loads(stored.attrs["design"])
        _ = (
            stored.attrs["seed"],
            stored["finished"],
            design["study"],
            design["problems"],
            design["algorithms"],
        )
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception as error:  # HDF5 reports damage with many exception types
        raise InputError(f"{path} is not a dmeta study, or is damaged. It was left untouched.") from error
    return stored


def read_journal(path: Path) -> Iterator[Record]:
    """Yield the records in the journal of the study at `path`, and skip damaged lines with a warning."""
    journal_path = get_journal_path(path)
    try:
        file = journal_path.open("rb")
    except FileNotFoundError:
        return
    with file:
        for line_number, line in enumerate(file, 1):
            try:
                # After a crash, blocks that were never flushed read as NUL bytes.
                cell, variables = json.loads(line.rpartition(b"\0")[2])
                yield Record(
                    dict(cell), {name: _decode_variable(*entry) for name, entry in variables.items()}
                )
            except ValueError, TypeError, AttributeError:
                if line.endswith(b"\n") and line.strip():  # otherwise it is an append in progress
                    log.warning("Skipped line %d of %s, which is damaged.", line_number, journal_path)


def _decode_variable(dimensions: list[str], shape: list[int], values: Any) -> tuple[tuple[str, ...], Any]:
    return tuple(dimensions), np.reshape(values, shape) if dimensions else values


class StudyWriter:
    """Appends records to the journal, and replaces the journal with the complete netCDF file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._next_write_time = 0.0
        self._has_append_failed = False

    def append_record(self, record: Record) -> None:
        """Append `record` to the journal. A failure is only logged: `write_study` can still store it."""
        variables = {
            name: (dims, np.shape(values), values) for name, (dims, values) in record.variables.items()
        }
        line = json.dumps([record.cell, variables], default=to_json_value) + "\n"
        journal_path = get_journal_path(self.path)
        try:
            with journal_path.open("a", encoding="utf-8") as file:
                file.write("\n" * self._has_append_failed + line)  # a failure may leave a partial line
            self._has_append_failed = False
        except OSError as error:
            if not self._has_append_failed:
                log.warning("Cannot write %s: %s. The study continues.", journal_path, error.strerror)
            self._has_append_failed = True

    @property
    def is_write_due(self) -> bool:
        return time.monotonic() >= self._next_write_time

    def write_study(self, study: xarray.Dataset) -> None:
        """Write the netCDF file and delete the journal. Raise StoreWriteError on failure."""
        start_time = time.monotonic()
        try:
            write_netcdf(study, self.path)
            get_journal_path(self.path).unlink(missing_ok=True)
        except OSError as error:
            raise StoreWriteError(f"Cannot write {error.filename or self.path}: {error.strerror}.") from None
        finally:
            interval = (time.monotonic() - start_time) / MAX_WRITE_TIME_FRACTION
            self._next_write_time = start_time + max(MIN_WRITE_INTERVAL_SECONDS, interval)
