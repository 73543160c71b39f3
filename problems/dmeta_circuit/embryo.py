"""Division times of the blastoderm, in minutes from the start of the first simulated cycle, and lineages."""

from typing import NamedTuple

LAST_CYCLE = 14


class Timetable(NamedTuple):
    """The division times, the duration of the mitosis before each, and the end time of the model."""

    divisions: tuple[float, ...]
    mitoses: tuple[float, ...]
    gastrulation: float

    @property
    def cycles(self) -> range:
        return range(LAST_CYCLE - len(self.divisions), LAST_CYCLE + 1)

    def get_time_span(self, cycle: int) -> tuple[float, float]:
        """Return the start and end times of `cycle`."""
        edges = (0.0, *self.divisions, self.gastrulation)
        index = self.cycles.index(cycle)
        return edges[index], edges[index + 1]

    def get_mitosis_time(self, cycle: int) -> float:
        """Return the time at which synthesis stops in `cycle`."""
        length = (*self.mitoses, 0.0)[self.cycles.index(cycle)]
        return round(self.get_time_span(cycle)[1] - length, 9)


# Indexed by the number of divisions.
TIMETABLES = (
    Timetable((), (), 50.0),
    Timetable((21.1,), (5.1,), 71.1),
    Timetable((12.4, 33.5), (3.3, 5.1), 83.5),
    Timetable((9.5, 21.9, 43.0), (3.0, 3.3, 5.1), 93.0),
    Timetable((7.8, 17.3, 29.7, 50.8), (3.3, 3.0, 3.3, 5.1), 100.8),
)


def get_cycle(lineage: int) -> int:
    """Return the cycle of `lineage`: its bit length, because nucleus n has the daughters 2n and 2n + 1."""
    return int(lineage).bit_length()
