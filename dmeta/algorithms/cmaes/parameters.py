"""The strategy parameters of CMA-ES for each population size.

Equation numbers are those of Hansen, "The CMA evolution strategy: a tutorial" (2016).
"""

import functools
import math

import numpy as np

from dmeta.jit import record


def compute_default_population(variable_count: int) -> int:
    return 4 + int(3 * math.log(variable_count))  # (48)


@functools.lru_cache(maxsize=16)
def tabulate_parameters(
    n: int, population: int, level_count: int, is_diagonal: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return a record for each level, whose population is `population << level`, and all their weights."""
    levels = [_compute_level(n, population << level, is_diagonal) for level in range(level_count)]
    parameters, weights = map(np.concatenate, zip(*levels))
    parameters["first_weight"] = parameters["population"] - population
    return parameters, weights


def _compute_level(n: int, population: int, is_diagonal: bool) -> tuple[np.ndarray, np.ndarray]:
    raw_weights = math.log((population + 1) / 2) - np.log(np.arange(1, population + 1))  # (49)
    positive, negative = np.split(raw_weights, [population // 2])
    mu_eff, negative_mu_eff = (part.sum() ** 2 / (part @ part) for part in (positive, negative))
    c_sigma = (mu_eff + 2) / (n + mu_eff + 5)  # (55)
    d_sigma = 1 + 2 * max(0, math.sqrt((mu_eff - 1) / (n + 1)) - 1) + c_sigma  # (55)
    c_c = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)  # (56)
    # A diagonal has fewer parameters, so it can be learned faster (Ros and Hansen 2008).
    speedup = (n + 2) / 3 if is_diagonal else 1
    c_1 = speedup * 2 / ((n + 1.3) ** 2 + mu_eff)  # (57)
    c_mu = min(1 - c_1, speedup * 2 * (0.25 + mu_eff - 2 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff))  # (58)
    negative_sum = min(
        1 + c_1 / c_mu,  # (50)
        1 + 2 * negative_mu_eff / (mu_eff + 2),  # (51)
        (1 - c_1 - c_mu) / (n * c_mu),  # (52)
    )
    weights = np.concatenate([positive / positive.sum(), -negative_sum * negative / negative.sum()])  # (53)
    parameters = record(
        population=population,
        first_weight=0,
        c_sigma=c_sigma,
        c_c=c_c,
        c_1=c_1,
        c_mu=c_mu,
        step_size_rate=c_sigma / d_sigma,
        sigma_path_gain=math.sqrt(c_sigma * (2 - c_sigma) * mu_eff),
        covariance_path_gain=math.sqrt(c_c * (2 - c_c) * mu_eff),
        covariance_decay=1 - c_1 - c_mu * weights.sum(),
        expected_norm=math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2)),
        min_integer_deviation=min(0.2, mu_eff / n),  # Marty et al. 2024
        stall_limit=60 + 30 * n // population,
    )
    return parameters, weights
