"""Lou and Reinitz's measures of parallel annealing: success rate, serial cost and adjusted speed-up.

A run's energy is its final one, `final_f`, where the runs have it, and otherwise their `best`.
For a maximised problem it is the negative of that.
"""

import itertools

import numpy as np
import scipy.optimize
import scipy.stats
import xarray as xr

from dmeta.errors import InputError
from dmeta.stats.runs import Runs, describe, get_run_scores, get_run_values, get_score_signs

_BIN_COUNT = 24
# Thousands of bin ranges are tested, so the level of each test must be low to limit false positives.
_SIGNIFICANCE_LEVEL = 1e-3


def _get_energies(runs: Runs) -> xr.DataArray:
    energies = get_run_scores(
        runs, "final_f" if isinstance(runs, xr.Dataset) and "final_f" in runs else "best"
    )
    energies = energies * get_score_signs(runs)
    return energies.min("island") if "island" in energies.dims else energies


def _get_iterations(runs: xr.Dataset) -> xr.DataArray:
    iterations = get_run_values(runs, "iterations")
    return iterations.max("island") if "island" in iterations.dims else iterations


def _find_valley(energies: np.ndarray) -> float:
    """Return the centre of the histogram's most significant valley, or NaN.

    A valley is a range of bins with, significantly, at most half the density of a range on either side.
    """
    energies = energies[np.isfinite(energies)]
    if len(np.unique(energies)) < 2:
        return np.nan
    logarithmic = energies.min() > 0
    values = np.log(energies) if logarithmic else energies
    # An outlier would compress all other values into one bin.
    span = np.quantile(values, [0.02, 0.98], method="nearest")
    edges = np.linspace(span[0], span[1], _BIN_COUNT + 1)
    cumulative = np.append(np.searchsorted(np.sort(values), edges[:-1]), np.sum(values <= span[1]))

    def compare_side(start: int, stop: int, side_counts: np.ndarray, widths: np.ndarray) -> float:
        inside_count, width = cumulative[stop] - cumulative[start], stop - start
        p = scipy.stats.binom.cdf(inside_count, inside_count + side_counts, width / (width + widths))
        return p[2 * inside_count * widths <= side_counts * width].min(initial=1.0)

    def compute_valley_p_value(bin_range: tuple[int, int]) -> float:
        start, stop = bin_range
        left = compare_side(start, stop, cumulative[start] - cumulative[:start], np.arange(start, 0, -1))
        right = compare_side(
            start, stop, cumulative[stop + 1 :] - cumulative[stop], np.arange(1, _BIN_COUNT - stop + 1)
        )
        return max(left, right)

    valley = min(itertools.combinations(range(1, _BIN_COUNT), 2), key=compute_valley_p_value)
    if compute_valley_p_value(valley) > _SIGNIFICANCE_LEVEL:
        return np.nan
    middle = edges[list(valley)].mean()
    return np.exp(middle) if logarithmic else middle


def success_rate(runs: Runs, threshold: float | None = None) -> xr.Dataset:
    """Return the `success_rate`, the fraction of runs whose energy is at most the `threshold`.

    By default that lies in the valley of the histogram of all the energies, so pass one problem at a time.
    Where there is none, `has_threshold` is False, the rate is NaN, and the attribute `note` says so.

    >>> float(success_rate([1.0, 1.1, 1.2] * 5 + [7.0, 7.5] * 5)["success_rate"])
    0.6
    """
    energies = _get_energies(runs)
    if threshold is None:
        if energies.sizes.get("problem", 1) > 1:
            raise InputError("Each problem has its own threshold. Select one with .sel(problem=...).")
        threshold = _find_valley(energies.values.ravel())
    has_threshold = not np.isnan(threshold)
    rate = (energies <= threshold).where(energies.notnull() & has_threshold).mean("run")
    note = (
        {} if has_threshold else {"note": "The energies show no valley between two groups. Pass a threshold."}
    )
    return xr.Dataset(
        {"success_rate": rate, "threshold": threshold, "has_threshold": has_threshold}, attrs=note
    )


def _select_successful_energies(runs: xr.Dataset, threshold: float) -> xr.DataArray:
    if np.isnan(threshold):
        raise InputError("The threshold is NaN, as when there is no valley. Omit it to count every run.")
    energies = _get_energies(runs)
    return energies.where(np.isfinite(energies) & (energies <= threshold))


def serial_cost(runs: xr.Dataset, threshold: float = np.inf) -> xr.DataArray:
    """Return the serial cost curve N_s(E): iterations against `energy`, from the successful serial runs.

    Besides `run`, they have one varied setting, such as the cooling speed. Each of its values gives a
    point, of mean energy and mean iterations. Adjacent points that are not monotonic are merged.
    """
    energies = _select_successful_energies(runs, threshold)
    varied_dimensions = [name for name, size in energies.sizes.items() if name != "run" and size > 1]
    if len(varied_dimensions) != 1:
        raise InputError(
            f"Serial runs must vary in one setting, such as the cooling speed, not in {varied_dimensions}."
        )
    iterations = _get_iterations(runs).where(energies.notnull())
    points = xr.Dataset({"energy": energies, "iterations": iterations}).mean("run")
    table = (
        points.assign(runs=energies.count("run"))
        .to_dataframe()
        .dropna(subset="energy")
        .sort_values("iterations")
    )
    isotonic_energies = scipy.optimize.isotonic_regression(
        table["energy"], weights=table["runs"], increasing=False
    ).x
    curve = np.exp(np.log(table["iterations"]).groupby(isotonic_energies).mean())
    if len(curve) < 2:
        raise InputError(
            "The serial runs do not get better with more iterations. Try a wider range of cooling speeds."
        )
    return xr.DataArray(curve.to_numpy(), coords={"energy": curve.index.to_numpy()}, name="serial_iterations")


def _interpolate_cost(curve: xr.DataArray, energies: xr.DataArray) -> xr.DataArray:
    """Interpolate `curve` as a power law. It is extrapolated only to higher energies."""
    curve_energies, requested, log_cost = curve["energy"].values, energies.values, np.log(curve.values)
    if curve_energies[0] > 0:
        curve_energies, requested = np.log(curve_energies), np.log(np.maximum(requested, curve_energies[0]))
    excess = np.maximum(requested - curve_energies[-1], 0)
    slope = np.polyfit(curve_energies, log_cost, 1)[0]
    return energies.copy(data=np.exp(np.interp(requested, curve_energies, log_cost) + slope * excess))


def adjusted_speedup(runs: xr.Dataset, serial: xr.DataArray, threshold: float = np.inf) -> xr.Dataset:
    """Return the `mean` and `std` of N_s(E_P) / N_P over the successful `runs`; `serial` is `serial_cost`.

    The curve is convex, so scatter in the energies raises the mean. `at_mean_energy` has no such bias.
    `off_curve` is the fraction of runs beyond the ends of the curve. One that beat every point of the curve
    gets the cost of the best, so its speed-up is a lower bound.
    """
    if not isinstance(serial, xr.DataArray) or serial.dims != ("energy",):
        raise InputError("serial must be the curve that dmeta.stats.serial_cost returns.")
    energies = _select_successful_energies(runs, threshold)
    iterations = _get_iterations(runs).where(energies.notnull())
    outside = (energies < serial["energy"].min()) | (energies > serial["energy"].max())
    return describe(_interpolate_cost(serial, energies) / iterations)[["mean", "std", "runs"]].assign(
        at_mean_energy=_interpolate_cost(serial, energies.mean("run")) / iterations.mean("run"),
        off_curve=outside.where(energies.notnull()).mean("run"),
    )
