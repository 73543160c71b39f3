"""The second time point: late gates that override their outputs once a first model is at steady state."""

import hashlib

import numpy as np

import dmeta
from dmeta_logic.search import descent
from dmeta_logic.simulation.late_gates import SecondTimeData, score_late_rows, simulate_late_gates
from dmeta_logic.simulation.states import build_model_table, simulate_model, unpack_states
from dmeta_logic.simulation.tables import build_gate_table
from dmeta_logic.training.problem import GateProblem, LogicProblem, Score, Selection, sum_squared_deviations


class SecondTimeProblem(GateProblem):
    """Choose late gates, from those not in a first model, that take its steady state to a later time's data.

    A species with late gates is clamped at their OR over the first state, and the others are simulated again.
    `time` is an index into the experiment's times, by default the one after the first problem's.
    """

    kernel = staticmethod(score_late_rows)
    improve = staticmethod(descent.run_descent)
    improve_migrations = descent.MIGRATIONS

    def __init__(self, first: LogicProblem, selection: Selection, time: int | None = None) -> None:
        network, experiment = first.network, first.experiment
        self.first, self.first_bits = first, first.bits(selection)
        self.experiment, self.cellnoptr = experiment, first.cellnoptr
        self.time = first.time + 1 if time is None else dmeta.require_count("time", time, first.time + 1)
        if self.time >= len(experiment.times):
            raise dmeta.InputError(
                f"A second time point requires data after time {experiment.times[first.time]:g}, "
                f"but the times are {', '.join(f'{t:g}' for t in experiment.times)}."
            )
        oscillating = np.compress(np.isnan(first.simulate(self.first_bits)).any(axis=0), network.species)
        if len(oscillating):
            raise dmeta.InputError(
                f"The first model has no steady state: {', '.join(oscillating)} oscillate."
            )

        excluded = dict.fromkeys(sorted({*np.flatnonzero(self.first_bits).tolist(), *first.forced}), False)
        early = build_model_table(network.select(self.first_bits), first.species_indices)
        cues = first._build_cue_masks(batched=False)
        measurement_count = first.count_measurements(self.time)
        divisor = first.count_measurements(first.time) if first.cellnoptr else measurement_count
        #: The `fit` of predicting each readout's mean at the second time.
        self.null_error = sum_squared_deviations(experiment.values[self.time]) / divisor
        data = SecondTimeData(
            early,
            build_gate_table(network, first.species_indices, excluded),
            cues,
            first._build_targets(experiment.values[self.time], None, divisor),
            simulate_model(early, cues, first.cellnoptr)[0],
            int(early.sizes.sum()),
            first.cellnoptr,
        )
        super().__init__(network, excluded, data, f"{first.name}, second time")
        self.patience = max(50_000, 200 * self.space.size)

    @property
    def identity(self) -> str:
        measured = np.nan_to_num(self.experiment.values[self.time], nan=np.inf).astype("<f8")
        parts = self.first.identity.encode(), self.first_bits.tobytes(), measured.tobytes()
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def improve_memory(self) -> descent.DescentState:
        return descent.create_descent_state(self.space.size)

    def score(self, selection: Selection) -> Score:
        """Return the score of late gates. The size term counts the first model's gates too."""
        return self._compute_score_terms(selection)

    def simulate(self, selection: Selection) -> np.ndarray:
        """Return the (condition, species) states at the second time, with NaN for undefined."""
        x = self._encode_selection(selection)
        state, undefined = dmeta.jit.compile_once(lambda: simulate_late_gates(self.data, x))
        columns = [self.first.species_indices[name] for name in self.network.species]
        return unpack_states(state, undefined, len(self.experiment.stimulated))[1:, columns]
