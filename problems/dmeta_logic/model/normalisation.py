"""Convert raw measurements to activities in [0, 1]."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

import dmeta
from dmeta_logic.model.experiment import Experiment

type Values = NDArray[np.float64]

MODES = ("time", "ctrl", "raw")
CELLNOPTR_EC50, CELLNOPTR_HILL = 0.5, 2.0
#: The automatic `ec50` lies between the conventional thresholds of a 1.5-fold and a 2-fold change.
MIN_EC50, MAX_EC50 = 0.5, 1.0
#: The smallest integer exponent that maps a 5-fold change above 0.95 for every automatic `ec50`.
DEFAULT_HILL = 3.0
#: The least denominator of a relative change, as a fraction of the readout's maximum.
BACKGROUND_FRACTION = 0.01
#: Values below minus this fraction of the table's maximum are not intensities with subtracted background.
MAX_NEGATIVE_FRACTION = 0.1
#: Normalised data that are at most this far outside [0, 1] are clipped.
CLIP_TOLERANCE = 0.2
RESUME_HINT = (
    "A run that dmeta 0.1 started with --normalise used CellNOptR's formula: resume it with "
    "--normalise-as-cellnoptr, or normalise=Normalisation(cellnoptr=True)."
)


@dataclass(frozen=True)
class Normalisation:
    """Settings of the normalisation. CellNOptR's parameter names are in parentheses."""

    mode: str = "time"
    """Compare a value with its baseline (time), its unstimulated control (ctrl) or nothing (raw)."""
    ec50: float | None = None
    """The relative change that maps to one half (EC50Data). None selects 0.5 to 1 for each readout."""
    hill: float | None = None
    """The exponent of the Hill function (HillCoef). None is 3."""
    noise: float = 0.0
    """The fraction of a readout's maximum at which a value is halved as noise (EC50Noise)."""
    detection: float = 0.0
    """Lower values count as missing (detection)."""
    saturation: float = math.inf
    """Higher values count as missing (saturation)."""
    change_threshold: float = 0.0
    """An absolute change up to this size counts as no change (changeTh)."""
    log_base: float | None = None
    """The base, if the data are logarithms. The other settings then refer to `log_base ** value`."""
    cellnoptr: bool = False
    """Use the formula of CellNOptR's normaliseCNOlist, in which None means ec50=0.5 and hill=2."""

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise dmeta.InputError(f"mode must be one of {', '.join(MODES)}, not {self.mode!r}.")
        for name in ("ec50", "hill"):
            if getattr(self, name) is not None:
                dmeta.require_between(name, getattr(self, name), 0, math.inf)
        for name in ("noise", "change_threshold"):
            dmeta.require_between(name, getattr(self, name), 0, math.inf)
        dmeta.require_between("detection", self.detection, -math.inf, math.inf)
        dmeta.require_between("saturation", self.saturation, self.detection, math.inf)
        if self.log_base is not None:
            dmeta.require_between("log_base", self.log_base, 1.1, 100)


def normalise(experiment: Experiment, settings: Normalisation | None = None) -> Experiment:
    """Return the experiment with its raw values converted to activities from 0 to 1."""
    settings = settings or Normalisation()
    with np.errstate(all="ignore"):
        if settings.log_base is not None:
            experiment = _undo_logarithm(experiment, settings.log_base)
        values = experiment.values
        is_valid = (settings.detection <= values) & (values <= settings.saturation)
        reference = _get_reference_values(experiment, settings.mode)
        maximum = np.where(is_valid, np.abs(values), 0).max(axis=(0, 1))
        compute = _compute_cellnoptr_activities if settings.cellnoptr else _compute_activities
        activities = compute(values, reference, is_valid, maximum, settings)

    notes = experiment.notes
    if lost_count := np.count_nonzero(np.isnan(activities) & ~np.isnan(values)):
        notes += (
            f"Normalisation left {lost_count} values missing: outside the range from detection="
            f"{settings.detection:g} to saturation={settings.saturation:g}, "
            "or without a usable reference value.",
        )
    if not (activities > 0.5).any():
        notes += (
            "No normalised value exceeds 0.5, so no readout responds. If the data are logarithms, set "
            "log_base; if the responses are small, lower ec50 (see `dmeta logic normalise --help`).",
        )
    resume_hint = "" if settings.cellnoptr else RESUME_HINT
    # Adding 0.0 converts -0.0 to 0.0.
    return replace(experiment, values=np.clip(activities, 0, 1) + 0.0, notes=notes, resume_hint=resume_hint)


def is_out_of_range(values: Values) -> NDArray[np.bool_]:
    """Mark the values that are too far outside [0, 1] to be normalised data."""
    return (values < -CLIP_TOLERANCE) | (values > 1 + CLIP_TOLERANCE)


def clip_to_unit_interval(experiment: Experiment) -> Experiment:
    """Clip values within CLIP_TOLERANCE of [0, 1], with a note. Raise InputError for any beyond."""
    values = experiment.values
    if is_out_of_range(values).any():
        raise dmeta.InputError("The experiment has values outside [0, 1]. Pass normalise=True.")
    if not (count := int(np.count_nonzero((values < 0) | (values > 1)))):
        return experiment
    note = (
        f"Clipped {count} value{'s' * (count > 1)} to [0, 1]; "
        f"the data range from {np.nanmin(values):g} to {np.nanmax(values):g}."
    )
    return replace(experiment, values=np.clip(values, 0, 1), notes=(*experiment.notes, note))


def _undo_logarithm(experiment: Experiment, log_base: float) -> Experiment:
    values = float(log_base) ** experiment.values
    if np.isinf(values).any():
        largest = np.nanmax(experiment.values)
        raise dmeta.InputError(
            f"The value {largest:g} is too large for a logarithm with log_base={log_base:g}."
        )
    return replace(experiment, values=values)


def _apply_hill(x: Values, ec50: float | Values, exponent: float) -> Values:
    return x**exponent / (ec50**exponent + x**exponent)


def _compute_activities(
    values: Values, reference: Values, is_valid: NDArray[np.bool_], maximum: Values, settings: Normalisation
) -> Values:
    """Apply the default formula, which is continuous in `values` if change_threshold is 0."""
    if settings.detection == 0 and (values < -MAX_NEGATIVE_FRACTION * maximum.max()).any():
        raise dmeta.InputError(
            f"The data go down to {np.nanmin(values):g}, so they are not intensities. For logarithms set "
            "--log-base (log_base=); to treat low values as missing set --detection (detection=) above 0. "
            "Both are options of `dmeta logic normalise` and settings of Normalisation."
        )
    exponent = DEFAULT_HILL if settings.hill is None else settings.hill
    values = np.where(is_valid, values, np.nan)

    def compute_noise_weight(signal: Values) -> Values | float:
        return np.abs(signal) / (settings.noise * maximum + np.abs(signal)) if settings.noise else 1.0

    if settings.mode == "raw":
        activities = _apply_hill(
            values.clip(0), MIN_EC50 if settings.ec50 is None else settings.ec50, exponent
        )
        return np.where(values <= 0, 0, activities * compute_noise_weight(values))

    # Dividing by the smaller value gives an n-fold increase and an n-fold decrease the same magnitude.
    change = values - reference
    is_unchanged = np.abs(change) <= settings.change_threshold
    denominator = np.maximum(np.minimum(values, reference), BACKGROUND_FRACTION * maximum)
    relative_change = np.where(is_unchanged, 0, np.minimum(np.abs(change) / denominator, 1e6))
    # On a logarithmic scale, the midpoint between no change and the readout's largest fold change.
    midpoint = np.sqrt(1 + np.fmax.reduce(relative_change, axis=(0, 1), initial=0)) - 1
    ec50 = midpoint.clip(MIN_EC50, MAX_EC50) if settings.ec50 is None else settings.ec50
    magnitude = _apply_hill(relative_change, ec50, exponent) * compute_noise_weight(
        np.maximum(values, reference)
    )
    response = np.where(is_unchanged, 0, np.sign(change) * magnitude)

    # A species must be active in order to decrease. The resting activity is the excess of the largest
    # decrease over the largest increase, within the condition or over all conditions of the readout.
    increase, decrease = np.fmax.reduce(response, initial=0), np.fmax.reduce(-response, initial=0)
    readout_excess = (decrease.max(axis=0) - increase.max(axis=0)).clip(0)
    return response + np.maximum(decrease - increase, readout_excess)


def _compute_cellnoptr_activities(
    values: Values, reference: Values, is_valid: NDArray[np.bool_], maximum: Values, settings: Normalisation
) -> Values:
    """Apply CellNOptR's formula, which rescales every time series that has any decrease to [0, 1]."""
    change = np.where(np.isnan(reference), 0.0, values - reference)
    activities = _apply_hill(
        values if settings.mode == "raw" else np.abs(change) / reference,
        CELLNOPTR_EC50 if settings.ec50 is None else settings.ec50,
        CELLNOPTR_HILL if settings.hill is None else settings.hill,
    )
    fraction = np.abs(values) / maximum
    activities *= fraction / (settings.noise + fraction)
    activities[change < -settings.change_threshold] *= -1
    if settings.mode != "raw":
        activities[np.abs(change) <= settings.change_threshold] = 0
    activities[~is_valid | np.isinf(activities)] = np.nan
    low, high = np.fmin.reduce(activities), np.fmax.reduce(activities)
    return np.where((low < 0) & (low < high), (activities - low) / (high - low), activities)


def _get_reference_values(experiment: Experiment, mode: str) -> Values:
    """Return the value that each measurement is compared with."""
    values = experiment.values
    if not experiment.has_baseline and mode == "time":
        raise dmeta.InputError("The data have no baseline to compare with. Normalise in mode ctrl or raw.")
    reference = np.broadcast_to(values[0] if experiment.has_baseline else np.nan, values.shape).astype(float)
    if mode == "ctrl":
        after_baseline = slice(int(experiment.has_baseline), None)
        reference[after_baseline] = values[after_baseline, _find_controls(experiment)]
    return reference


def _find_controls(experiment: Experiment) -> list[int]:
    """Return, for each condition, the index of the one with the same inhibitors and the fewest stimuli."""
    stimulus_counts = experiment.stimulated.sum(axis=1)
    labels = experiment.conditions
    controls: dict[bytes, int] = {}
    for index in np.flatnonzero(stimulus_counts == stimulus_counts.min()).tolist():
        other = controls.setdefault(experiment.inhibited[index].tobytes(), index)
        if other != index:
            raise dmeta.InputError(
                f"Mode ctrl needs one control for each set of inhibitors, but {labels[other]!r} and "
                f"{labels[index]!r} both have the fewest stimuli."
            )
    for label, inhibited in zip(labels, experiment.inhibited):
        if inhibited.tobytes() not in controls:
            raise dmeta.InputError(
                f"Mode ctrl needs a control for {label!r}: its inhibitors without stimuli."
            )
    return [controls[inhibited.tobytes()] for inhibited in experiment.inhibited]
