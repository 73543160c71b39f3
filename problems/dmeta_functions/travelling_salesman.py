"""The travelling salesman problem, symmetric or asymmetric."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike

import dmeta
from dmeta.jit import kernel, record
from dmeta_functions.tour_search import TourData, TourMemory, compute_tour_length, improve_tour

NEIGHBOUR_COUNT = 16


@kernel
def _evaluate_tours(data: TourData, x: np.ndarray, out: np.ndarray, start: int, stop: int, seed: int) -> None:
    for row in range(start, stop):
        out[row, 0] = compute_tour_length(data.distances, x[row])


def _validate_distances(distances: ArrayLike) -> np.ndarray:
    try:
        matrix = np.array(distances, float, order="C")
    except (TypeError, ValueError) as error:
        raise dmeta.InputError(f"distances must be a square matrix of numbers: {error}") from None
    if matrix.ndim != 2 or not 0 < matrix.shape[0] == matrix.shape[1]:
        raise dmeta.InputError(
            f"distances must be a square matrix, got shape {matrix.shape}. "
            "For coordinates, pass scipy.spatial.distance.cdist(points, points)."
        )
    np.fill_diagonal(matrix, 0.0)
    for a, b in np.argwhere(~((matrix >= 0) & (matrix < np.inf)))[:1]:
        raise dmeta.InputError(
            f"distances must be finite and at least 0, but distances[{a}, {b}] is {matrix[a, b]:g}. "
            "Give a missing edge a distance greater than the length of any tour."
        )
    return matrix


class TravellingSalesman(dmeta.CompiledProblem):
    """The length of a closed tour, with 2-opt and Or-opt moves as its local search."""

    kernel = staticmethod(_evaluate_tours)
    improve = staticmethod(improve_tour)

    def __init__(self, distances: ArrayLike) -> None:
        matrix = _validate_distances(distances)
        size = len(matrix)
        incoming = matrix.T.copy()
        np.fill_diagonal(incoming, np.inf)
        neighbours = np.argsort(incoming, kind="stable")[:, : min(NEIGHBOUR_COUNT, size - 1)].copy()
        is_symmetric = np.array_equal(matrix, matrix.T)
        data = TourData(matrix, neighbours, np.take_along_axis(incoming, neighbours, axis=1), is_symmetric)
        with np.errstate(divide="ignore", over="ignore"):
            space = dmeta.Permutation(size, heuristic=1 / np.abs(matrix), cyclic=True)
        super().__init__(space, data, name="tsp")
        self._digest = hashlib.sha256(matrix.tobytes()).hexdigest()

    @property
    def identity(self) -> str:
        return f"{self.name} {self._digest}"

    def improve_memory(self) -> TourMemory:
        size = self.space.size
        return TourMemory(
            positions=np.zeros(size, np.int64),
            queue=np.zeros(size, np.int64),
            is_queued=np.zeros(size, bool),
            successors=np.full(size, -1),
            scalars=record(queue_start=0, queue_length=0),
        )


def tsp(distances: ArrayLike) -> TravellingSalesman:
    """The shortest closed tour through all cities, where `distances[a, b]` leads from city a to city b.

    A solution lists the cities in the order of the tour. The matrix may be asymmetric, and its diagonal is
    ignored.

    >>> tsp([[0, 1, 9], [9, 0, 2], [3, 9, 0]]).evaluate([[0, 1, 2], [2, 1, 0]]).tolist()
    [[6.0], [27.0]]
    """
    return TravellingSalesman(distances)
