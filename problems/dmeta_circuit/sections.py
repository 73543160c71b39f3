"""The syntax of circuit files: sections between `$name` and `$$`, and their lines of numbers."""

import itertools
import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import dmeta
from dmeta_circuit.circuit import Frame
from dmeta_circuit.embryo import LAST_CYCLE, get_cycle

_NUMERIC = re.compile(r"[-+]?\.?[0-9]")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


class Line(NamedTuple):
    number: int
    text: str


@dataclass
class Section:
    """The non-blank lines of a section. `first` and `last` are the line numbers of `$name` and `$$`."""

    file: str
    name: str
    first: int
    last: int = 0
    lines: list[Line] = field(default_factory=list)
    frame_lines: list[Line] = field(default_factory=list)  # where each frame read from it starts

    def make_error(self, line: Line | None, reason: str) -> dmeta.InputError:
        number = line.number if line else self.first
        return dmeta.InputError(f"{self.file}, section ${self.name}, line {number}: {reason}.")

    def parse_number(self, line: Line, token: str) -> float:
        if not _NUMBER.fullmatch(token) or not math.isfinite(float(token)):
            hint = "; separate values with spaces, and write decimals with a point" if "," in token else ""
            raise self.make_error(line, f"{token[:40]!r} is not a finite number{hint}")
        return float(token)

    def parse_numbers(self, line: Line, count: int, description: str) -> list[float]:
        values = [self.parse_number(line, token) for token in line.text.split()]
        if len(values) != count:
            raise self.make_error(line, f"expected {count} numbers ({description}), found {len(values)}")
        return values

    def get_numeric_lines(self, width: int) -> list[Line]:
        """Return the rows of numbers, including rows of `width` values whose first value is malformed."""

        def is_row(text: str) -> bool:
            tokens = text.split()
            is_malformed = len(tokens) == width > 1 and all(map(_NUMBER.fullmatch, tokens[1:]))
            return bool(_NUMERIC.match(text)) or (is_malformed and text[0] not in "#/")

        return [line for line in self.lines if is_row(line.text)]

    def parse_frames(self, column_count: int, has_time: bool = True) -> list[Frame]:
        """Read a table of `lineage time value...`, by time, or one of `lineage value`, by cycle."""
        description = f"lineage, time and {column_count} values" if has_time else "lineage and value"
        # A header of a two-column table, such as "Cycle 13", would be mistaken for a malformed row.
        lines = self.get_numeric_lines(2 + column_count if has_time else 0)
        rows = [(line, self.parse_numbers(line, 1 + has_time + column_count, description)) for line in lines]
        if not rows:
            raise self.make_error(None, f"the table has no rows of {description}")
        for line, (lineage, *_) in rows:
            if lineage % 1 or not 1 <= lineage < 2**LAST_CYCLE:
                raise self.make_error(
                    line, f"{lineage:g} is not the lineage number of a nucleus up to cycle 14"
                )

        frames: list[Frame] = []
        self.frame_lines = []
        for (time, _), group in itertools.groupby(
            rows, key=lambda row: (row[1][1] if has_time else 0.0, get_cycle(int(row[1][0])))
        ):
            group_lines, values = zip(*group)
            first = int(values[0][0])
            if frames and (time, get_cycle(first)) <= (frames[-1].time, get_cycle(frames[-1].lineages[0])):
                raise self.make_error(group_lines[0], "rows must be grouped by increasing time and cycle")
            for expected, (line, row) in enumerate(zip(group_lines, values), first):
                if row[0] != expected:
                    raise self.make_error(
                        line, f"expected lineage {expected}, as they are consecutive, not {row[0]:g}"
                    )
            frames.append(Frame(time, range(first, first + len(values)), np.array(values)[:, -column_count:]))
            self.frame_lines.append(group_lines[0])
        return frames


class Sections:
    """All sections of a file, by name."""

    def __init__(self, text: str, file: str) -> None:
        self.file = file
        self._sections_by_name: dict[str, list[Section]] = {}
        section = None
        for number, raw in enumerate(text.split("\n"), 1):
            line = Line(number, raw.strip())
            if section is None:
                if line.text == "$$":
                    raise dmeta.InputError(
                        f"{file}, line {number}: $$ closes no section. A $name line may be missing."
                    )
                if line.text.startswith("$"):
                    section = Section(file, line.text.split()[0][1:], number)
                    self._sections_by_name.setdefault(section.name, []).append(section)
            elif line.text == "$$":
                section.last, section = number, None
            elif re.fullmatch(r"\$[\w.]+", line.text):
                raise section.make_error(line, f"{line.text} opens before this section is closed with $$")
            elif line.text:
                section.lines.append(line)
        if section is not None:
            raise section.make_error(None, "the file ends before this section is closed with $$")

    def get(self, name: str) -> Section | None:
        first, *others = self._sections_by_name.get(name, [None])
        if first and others and others[0]:
            raise others[0].make_error(None, f"the section already appeared at line {first.first}")
        return first

    def require(self, name: str, referrer: tuple[Section, Line] | None = None) -> Section:
        """Return the section `name`. Raise InputError, at the `referrer` line if given, if it is missing."""
        if section := self.get(name):
            return section
        reason = f"there is no section ${name}"
        error = referrer[0].make_error(referrer[1], reason) if referrer else f"{self.file}: {reason}."
        raise dmeta.InputError(f"{error}{dmeta.suggest(name, self._sections_by_name)}")
