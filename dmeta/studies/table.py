"""The records of a study as dense arrays over its grid."""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray

from dmeta.storage.study import Cell, Record

# The values of a cell whose run has not ended. Other variables are NaN.
FILL_VALUES = {
    "finished": False,
    "failed": False,
    "hit": False,
    "feasible": False,
    "error": "",
    "stop_reason": "",
    "seed": -1,
}
TEXT_VARIABLES = ("label",)  # padded with ""
# Their labels depend on the problem, so the table does not keep them.
PROBLEM_DIMENSIONS = ("variable", "other_variable", "objective", "constraint")
REQUIRED_VARIABLES = ("best", "evaluations", "island_evaluations", "iterations", "seconds")


class Table:
    """Dense arrays over the grid. Their other dimensions grow to fit the longest record, padded with NaN."""

    def __init__(self, grid: dict[str, list[Any]], stored: xarray.Dataset | None = None) -> None:
        if stored is not None:
            grid = {
                name: _merge_labels(stored[name].values.tolist(), labels) for name, labels in grid.items()
            }
        self.grid = grid
        self._label_indices = {
            name: {label: i for i, label in enumerate(labels)} for name, labels in grid.items()
        }
        self._shape = tuple(map(len, grid.values()))
        self._dimensions: dict[str, tuple[str, ...]] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._sizes: dict[str, int] = {}
        self._coordinates: dict[str, Any] = {}
        for name in (*FILL_VALUES, *REQUIRED_VARIABLES):
            self._ensure_capacity(name, (), ())
        if stored is not None:
            self._load_dataset(stored)

    def _load_dataset(self, stored: xarray.Dataset) -> None:
        cells = np.ix_(
            *self.get_label_indices({name: stored[name].values.tolist() for name in self.grid}).values()
        )
        for name, variable in stored.variables.items():
            if "run" in variable.dims and name != "run":
                values = variable.transpose(*self.grid, ...)
                grid_rank = len(self.grid)
                array = self._ensure_capacity(
                    str(name), tuple(map(str, values.dims[grid_rank:])), values.shape[grid_rank:]
                )
                array[self._index_record(cells, values.shape[grid_rank:])] = values.values
            elif variable.dims == (name,) and name not in (*self.grid, *PROBLEM_DIMENSIONS):
                self._coordinates[str(name)] = variable.values

    def _ensure_capacity(self, name: str, dimensions: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
        """Return the array of variable `name`, allocated or enlarged to hold a record of `shape`."""
        if name in self.grid:  # a result variable with the name of a varied setting
            name = f"{name}_found"
        for dimension, size in zip(dimensions, shape):
            self._sizes[dimension] = max(self._sizes.get(dimension, 0), size)
        previous = self._arrays.get(name)
        capacities = (0,) * len(shape) if previous is None else previous.shape[len(self._shape) :]
        if previous is None or any(size > capacity for size, capacity in zip(shape, capacities)):
            # Growing by at least 25% keeps the copying linear in the number of runs.
            new_capacities = [
                capacity if size <= capacity else max(size, capacity + capacity // 4)
                for size, capacity in zip(shape, capacities)
            ]
            fill_value = FILL_VALUES.get(name, "" if name in TEXT_VARIABLES else np.nan)
            dtype = object if isinstance(fill_value, str) else type(fill_value)
            self._arrays[name] = np.full((*self._shape, *new_capacities), fill_value, dtype)
            self._dimensions[name] = dimensions
            if previous is not None:
                self._arrays[name][tuple(map(slice, previous.shape))] = previous
        return self._arrays[name]

    def get_label_indices(self, grid: dict[str, list[Any]]) -> dict[str, list[int]]:
        """Return the indices of the labels in `grid`. xarray's `sel` would treat booleans as a mask."""
        return {
            name: [indices[label] for label in grid[name]] for name, indices in self._label_indices.items()
        }

    @staticmethod
    def _index_record(cells: Any, shape: tuple[int, ...]) -> Any:
        """Return the index of the part of `cells` that values of `shape` occupy."""
        return (*cells, *map(slice, shape))

    def _get_cell_index(self, cell: Cell) -> tuple[int, ...]:
        return tuple(indices[cell[name]] for name, indices in self._label_indices.items())

    def is_finished(self, cell: Cell) -> bool:
        return bool(self._arrays["finished"][self._get_cell_index(cell)])

    def add_record(self, record: Record) -> None:
        index = self._get_cell_index(record.cell)
        for name, (dimensions, values) in record.variables.items():
            if dimensions == (name,):
                self._coordinates[name] = values
            else:
                shape = np.shape(values) if dimensions else ()
                self._ensure_capacity(name, dimensions, shape)[self._index_record(index, shape)] = values

    def replay_records(self, records: Iterable[Record]) -> None:
        """Add records from a journal. A damaged one that does not fit the grid leaves its run unfinished."""
        for record in records:
            with contextlib.suppress(LookupError, TypeError, ValueError):
                self.add_record(record)

    def to_dataset(self) -> xarray.Dataset:
        variables = {}
        for name, dimensions in self._dimensions.items():
            sizes = tuple(self._sizes[dimension] for dimension in dimensions)
            values = self._ensure_capacity(name, dimensions, sizes)[self._index_record([...], sizes)]
            variables[name] = ((*self.grid, *dimensions), values)
        return xarray.Dataset(variables, self.grid | self._coordinates)


def _merge_labels(stored: list[Any], requested: list[Any]) -> list[Any]:
    return list(dict.fromkeys([*stored, *requested]))
