"""Quality indicators of Pareto fronts.

A front is a result of `minimize` or `study`, a DataArray with the dimensions `solution` and `objective`, or
a table with one row per solution. Further dimensions, such as a study's runs, are kept in the result.
Objectives are minimised, unless the coordinate `maximize` of a result says otherwise. A reference point or
front is in the same sign as the result.
Infeasible solutions, and rows that are not finite (a study pads its fronts with NaN), are excluded;
an empty front gets the indicator's worst value.

jMetal 4.5 rescales objectives so that the reference front spans [0, 1], and departs from the textbook in
other ways. Its hypervolume and IGD have `_jmetal` in their names; both spreads are its own.
"""

from collections.abc import Callable

import moocore
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from dmeta.errors import InputError

__all__ = [
    "epsilon_additive",
    "generalised_spread",
    "hypervolume",
    "hypervolume_jmetal",
    "igd",
    "igd_jmetal",
    "reference_front",
    "spread",
]

type Front = xr.Dataset | xr.DataArray | ArrayLike
type _Indicator = Callable[[np.ndarray, np.ndarray], float]
_DIMENSIONS = ("solution", "objective")


def hypervolume(front: Front, reference_point: ArrayLike) -> xr.DataArray:
    """Return the volume that the front dominates, up to `reference_point`. Larger is better.

    A scalar applies to every objective. The cost grows steeply beyond five objectives.

    >>> float(hypervolume([[1, 2], [2, 1]], reference_point=[3, 3]))
    3.0
    """
    f = _convert_front(front)
    upper_corner = np.asarray(reference_point, dtype=float)
    if upper_corner.shape not in ((), (f.sizes["objective"],)) or not np.isfinite(upper_corner).all():
        raise InputError(
            f"reference_point must be one finite number, or one for each of the {f.sizes['objective']} "
            "objectives. To compare with a reference front, use hypervolume_jmetal."
        )
    signs = _get_signs(f)
    upper_corner = upper_corner * signs
    return _map_fronts(
        "hypervolume", f * signs, lambda points: moocore.hypervolume(points, upper_corner), empty_value=0.0
    )


def hypervolume_jmetal(front: Front, reference: Front) -> xr.DataArray:
    """Return the dominated fraction of the reference front's bounding box. Larger is better."""

    def compute_indicator(points: np.ndarray, _: np.ndarray) -> float:
        return moocore.hypervolume(points.clip(0.0, 1.0), np.ones(points.shape[1]))

    return _compare_to_reference(
        "hypervolume_jmetal", front, reference, _with_rescaling(compute_indicator), empty_value=0.0
    )


def igd(front: Front, reference: Front) -> xr.DataArray:
    """Return the inverted generational distance: the mean distance from a reference point to the front."""
    return _compare_to_reference("igd", front, reference, moocore.igd)


def igd_jmetal(front: Front, reference: Front) -> xr.DataArray:
    """Return the Euclidean norm of IGD's distances, rescaled, over the number of reference points.

    It shrinks as the reference front grows, so it cannot be compared with `igd`.
    """

    def compute_indicator(points: np.ndarray, reference_points: np.ndarray) -> float:
        return float(np.linalg.norm(_compute_distances(reference_points, points))) / len(reference_points)

    return _compare_to_reference("igd_jmetal", front, reference, _with_rescaling(compute_indicator))


def epsilon_additive(front: Front, reference: Front) -> xr.DataArray:
    """Return the minimum amount to subtract from all objectives so that the front covers the reference front.

    The textbook and jMetal agree: nothing is rescaled, so the objective with the largest units dominates.
    """
    return _compare_to_reference("epsilon_additive", front, reference, moocore.epsilon_additive)


def spread(front: Front, reference: Front) -> xr.DataArray:
    """Return Deb's spread for two objectives: 0 for even gaps that reach both ends of the reference front."""

    def compute_indicator(points: np.ndarray, reference_points: np.ndarray) -> float:
        if points.shape[1] != 2:
            raise InputError(f"spread needs two objectives, not {points.shape[1]}. Use generalised_spread.")
        points, reference_points = (rows[np.lexsort(rows.T[::-1])] for rows in (points, reference_points))
        gaps = np.linalg.norm(np.diff(points, axis=0), axis=1)
        return _compute_spread(gaps, np.linalg.norm(points[[0, -1]] - reference_points[[0, -1]], axis=1))

    return _compare_to_reference("spread", front, reference, _with_rescaling(compute_indicator))


def generalised_spread(front: Front, reference: Front) -> xr.DataArray:
    """Return the spread for any number of objectives, from each point's distance to its nearest neighbour."""

    def compute_indicator(points: np.ndarray, reference_points: np.ndarray) -> float:
        distinct = np.unique(points, axis=0)
        if len(distinct) == 1:
            return 1.0
        gaps = _compute_distances(points, distinct, neighbour_rank=2)
        return _compute_spread(
            gaps, _compute_distances(reference_points[reference_points.argmax(axis=0)], distinct)
        )

    return _compare_to_reference("generalised_spread", front, reference, _with_rescaling(compute_indicator))


def reference_front(*fronts: Front) -> xr.DataArray:
    """Pool fronts, or all the runs of a study, and keep the distinct points that no other dominates.

    >>> reference_front([[1, 3], [2, 2]], [[1, 2], [3, 0]]).values.tolist()
    [[1.0, 2.0], [3.0, 0.0]]
    """
    if not fronts:
        raise InputError("reference_front needs at least one front.")
    first = _convert_front(fronts[0])
    aligned = [_align_objectives(_convert_front(front), first) for front in fronts]
    signs = _get_signs(*aligned)
    points = np.concatenate([_select_finite_rows(f.values) for f in aligned]) * signs
    reference_points = np.unique(moocore.filter_dominated(points), axis=0) if len(points) else points
    names = {"objective": first["objective"].values} if "objective" in first.coords else None
    pooled = xr.DataArray(reference_points * signs, dims=_DIMENSIONS, coords=names, name="f")
    return pooled.assign_coords(maximize=("objective", signs < 0)) if (signs < 0).any() else pooled


def _convert_front(front: Front) -> xr.DataArray:
    """Convert any form of front to an array that ends in (solution, objective)."""
    if isinstance(front, xr.Dataset):
        if "f" not in front:
            raise InputError("This Dataset has no variable 'f': pass a result, or the objective values.")
        front = front["f"].where(front["violation"] <= 0) if "violation" in front else front["f"]
    if isinstance(front, xr.DataArray) and set(_DIMENSIONS) <= set(front.dims):
        return front.astype(float).transpose(..., *_DIMENSIONS)
    requirement = "A front needs one row of numbers per solution and one column per objective"
    try:
        table = np.asarray(front, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{requirement}: {error}") from None
    if table.ndim != 2:
        raise InputError(f"{requirement}, but this one has the shape {table.shape}.")
    return xr.DataArray(table, dims=_DIMENSIONS)


def _align_objectives(f: xr.DataArray, template: xr.DataArray) -> xr.DataArray:
    """Check that `f` has the objectives of `template`, and reorder them if the names match."""
    if f.sizes["objective"] != template.sizes["objective"]:
        raise InputError(
            f"One front has {template.sizes['objective']} objectives and another has {f.sizes['objective']}."
        )
    if "objective" in f.coords and set(f["objective"].values) == set(template["objective"].values):
        return f.sel(objective=template["objective"].values)
    return f


def _get_signs(*fronts: xr.DataArray) -> np.ndarray:
    """Return -1 for each objective that the aligned `fronts` mark as maximised, and 1 for the others."""
    count = fronts[0].sizes["objective"]
    rows = {
        tuple(row)
        for f in fronts
        if "maximize" in f.coords
        for row in f["maximize"]
        .broadcast_like(f["objective"])
        .transpose(..., "objective")
        .values.reshape(-1, count)
    }
    if len(rows) > 1:
        raise InputError("These fronts differ in `maximize`. Select one problem with .sel(problem=...).")
    return np.where(rows.pop() if rows else [False] * count, -1.0, 1.0)


def _select_finite_rows(f: np.ndarray) -> np.ndarray:
    rows = f.reshape(-1, f.shape[-1])
    return rows[np.isfinite(rows).all(axis=1)]


def _map_fronts(
    name: str, f: xr.DataArray, compute_indicator: Callable[[np.ndarray], float], empty_value: float
) -> xr.DataArray:
    def score_front(rows: np.ndarray) -> float:
        points = _select_finite_rows(rows)
        return compute_indicator(points) if len(points) else empty_value

    scores = xr.apply_ufunc(
        score_front, f, input_core_dims=[_DIMENSIONS], vectorize=True, output_dtypes=[float], keep_attrs=False
    )
    return scores.rename(name)


def _compare_to_reference(
    name: str, front: Front, reference: Front, compute_indicator: _Indicator, empty_value: float = np.inf
) -> xr.DataArray:
    f = _convert_front(front)
    reference_f = _align_objectives(_convert_front(reference), f)
    if reference_f.ndim > 2:
        raise InputError("The reference holds several fronts. Pool them with reference_front.")
    signs = _get_signs(f, reference_f)
    reference_points = _select_finite_rows(reference_f.values) * signs
    if not len(reference_points):
        raise InputError("The reference front has no feasible, finite point.")
    return _map_fronts(
        name, f * signs, lambda points: compute_indicator(points, reference_points), empty_value
    )


def _with_rescaling(compute_indicator: _Indicator) -> _Indicator:
    def compute_rescaled(points: np.ndarray, reference_points: np.ndarray) -> float:
        low, extent = reference_points.min(axis=0), np.ptp(reference_points, axis=0)
        if not extent.all():
            raise InputError(
                "This indicator rescales by the reference front's range, "
                f"which is zero in objective {extent.argmin() + 1} of {len(extent)}."
            )
        return compute_indicator((points - low) / extent, (reference_points - low) / extent)

    return compute_rescaled


def _compute_distances(origins: np.ndarray, points: np.ndarray, neighbour_rank: int = 1) -> np.ndarray:
    """Return each origin's distance to its `neighbour_rank`-th nearest neighbour in `points`."""
    from scipy.spatial import KDTree

    return KDTree(points).query(origins, k=[neighbour_rank])[0][:, 0]


def _compute_spread(gaps: np.ndarray, extreme_distances: np.ndarray) -> float:
    if not gaps.any():
        return 1.0
    return (extreme_distances.sum() + np.abs(gaps - gaps.mean()).sum()) / (
        extreme_distances.sum() + gaps.sum()
    )
