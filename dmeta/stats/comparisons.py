"""Rank tests of whether settings differ. Smaller values are better, unless the problem is maximised."""

import functools
from collections.abc import Hashable

import numpy as np
import pandas as pd
import scipy.stats
import xarray as xr

from dmeta.errors import InputError, require_between
from dmeta.stats.runs import Runs, get_run_scores, get_score_signs, require_dimension


def mann_whitney(a: Runs, b: Runs) -> xr.Dataset:
    """Test two independent sets of runs, returning Mann and Whitney's `u` for `a` and the two-sided `p`.

    `a_smaller` is the probability that a run of `a` has a smaller value than one of `b`, ties counting half.
    The sets may differ in size, their other dimensions broadcast, and a study is compared by `best`.

    >>> float(mann_whitney([1, 2, 3], [4, 5, 6])["p"])
    0.1
    """

    def compare_samples(first: np.ndarray, second: np.ndarray) -> tuple[float, float, float]:
        first, second = first[~np.isnan(first)], second[~np.isnan(second)]
        if not len(first) or not len(second):
            return np.nan, np.nan, np.nan
        if min(first.min(), second.min()) == max(first.max(), second.max()):
            return len(first) * len(second) / 2, 1.0, 0.5  # SciPy divides by the zero variance
        u, p = scipy.stats.mannwhitneyu(first, second)
        return u, p, 1 - u / (len(first) * len(second))

    statistics = xr.apply_ufunc(
        compare_samples,
        get_run_scores(a),
        get_run_scores(b),
        input_core_dims=[["run"]] * 2,
        output_core_dims=[[]] * 3,
        exclude_dims={"run"},
        vectorize=True,
    )
    return xr.Dataset(dict(zip(("u", "p", "a_smaller"), statistics)))


def _convert_to_table(table: Runs, between: Hashable) -> xr.DataArray:
    """Return a table with the dimensions `run` and `between`; an unlabelled one has a row per run."""
    if not isinstance(table, xr.Dataset | xr.DataArray) and np.ndim(table) == 2:
        names = {between: list(table.columns)} if isinstance(table, pd.DataFrame) else None
        table = xr.DataArray(np.asarray(table), dims=("run", between), coords=names)
    values = get_run_scores(table)
    require_dimension(values, between)
    if values.sizes[between] < 2:
        raise InputError(f"A comparison needs at least two values of {between!r}.")
    return values


@functools.lru_cache(maxsize=16)
def _compute_rank_difference_tail(rows: int, columns: int) -> np.ndarray:
    """Return P(|D| >= d) for d = 0, 1, ..., where D is the difference of two random rank sums."""
    differences = np.arange(1 - columns, columns)
    row_distribution = np.where(differences == 0, 0, columns - np.abs(differences)) / (
        columns * (columns - 1)
    )
    distribution = functools.reduce(np.convolve, [row_distribution] * rows)
    # Sum from the tail, to keep the precision of small probabilities.
    return np.minimum(2 * np.cumsum(distribution[: len(distribution) // 2 + 1])[::-1], 1.0)


def _adjust_holm(p: np.ndarray) -> np.ndarray:
    order = np.argsort(p)
    adjusted = np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(adjusted, 1.0)


def _compute_friedman(table: np.ndarray) -> tuple[int, np.ndarray, float, float, np.ndarray, np.ndarray]:
    complete = table[~np.isnan(table).any(axis=1)]
    rows, columns = complete.shape
    if not rows:
        nan_matrix = np.full((columns, columns), np.nan)
        return 0, nan_matrix[0], np.nan, np.nan, nan_matrix, nan_matrix
    ranks = scipy.stats.rankdata(complete, axis=1)
    sums, centred = ranks.sum(axis=0), ranks - (columns + 1) / 2
    # This form includes the correction for ties. Unlike SciPy's, it accepts two columns and all ties.
    statistic = (
        (columns - 1) * (centred.sum(axis=0) ** 2).sum() / (centred**2).sum() if centred.any() else 0.0
    )
    pairwise = _compute_rank_difference_tail(rows, columns)[np.ceil(np.abs(sums[:, None] - sums)).astype(int)]
    pairs, holm = np.triu_indices(columns, 1), np.ones_like(pairwise)
    holm[pairs] = holm.T[pairs] = _adjust_holm(pairwise[pairs])
    return rows, sums, statistic, scipy.stats.chi2.sf(statistic, columns - 1), pairwise, holm


def friedman(
    table: Runs, between: str = "algorithm", larger_is_better: bool | xr.DataArray | None = None
) -> xr.Dataset:
    """Rank the settings `between` within each run, and test whether their ranks differ.

    Returns Friedman's `statistic` and `p`; `rank_sum` and `mean_rank`, where 1 is best; and the exact
    p-values of Eisinga et al. (2017) as `pairwise_p` and `pairwise_p_holm` (`between`, other).
    A run with a missing value is excluded, and `runs` counts the rest. `larger_is_better` may vary along
    another dimension, such as one of indicators. By default it is true for a maximised study or its `best`.

    >>> round(float(friedman([[1, 2, 3], [1, 3, 2], [1, 2, 3], [1, 2, 3]])["p"]), 4)
    0.0388
    """
    values = _convert_to_table(table, between)
    statistics = xr.apply_ufunc(
        _compute_friedman,
        values * (get_score_signs(table) if larger_is_better is None else xr.where(larger_is_better, -1, 1)),
        input_core_dims=[["run", between]],
        output_core_dims=[[], [between], [], [], [between, "other"], [between, "other"]],
        vectorize=True,
    )
    names = ("runs", "rank_sum", "statistic", "p", "pairwise_p", "pairwise_p_holm")
    test = xr.Dataset(dict(zip(names, statistics))).assign_coords(other=values[between].values)
    return test.assign(mean_rank=test["rank_sum"] / test["runs"])


def mask_significant_pairs(test: xr.Dataset, alpha: float, holm: bool) -> xr.DataArray:
    """Return True for each pair where both Friedman's test and the pairwise test are significant."""
    alpha = require_between("alpha", alpha, 0, 1)
    return (test["pairwise_p_holm" if holm else "pairwise_p"] < alpha) & (test["p"] < alpha)


def wins(
    table: Runs,
    between: str = "algorithm",
    larger_is_better: bool | xr.DataArray | None = None,
    alpha: float = 0.05,
    holm: bool = True,
) -> xr.DataArray:
    """Count, for each of the settings `between`, the others that it beats significantly by `friedman`."""
    test = friedman(table, between, larger_is_better)
    sums = test["rank_sum"]
    others = xr.Variable(["other" if name == between else name for name in sums.dims], sums.values)
    better = sums < others
    return (mask_significant_pairs(test, alpha, holm) & better).sum("other").rename("wins")
