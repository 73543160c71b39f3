"""Read the circuit files of the fly and flyOpt programs. Values are found by position, never by label."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import dmeta
from dmeta_circuit.circuit import MISSING, PENALISED, Circuit, Frame, Genotype, Parameters
from dmeta_circuit.embryo import LAST_CYCLE, TIMETABLES, Timetable, get_cycle
from dmeta_circuit.sections import Line, Section, Sections
from dmeta_circuit.settings import parse_settings, reject_delay_model
from dmeta_circuit.sources import resolve_path

_RANGE = re.compile(r"\(\s*([^(),\s]+)\s*,\s*([^(),\s]+)\s*\)")


class _Header(NamedTuple):
    genes: str
    inputs: str
    timetable: Timetable
    nuclei: int
    diffusion_schedule: str

    def get_shapes(self) -> dict[str, tuple[int, ...]]:
        genes = len(self.genes)
        special = {"T": (genes, genes), "E": (genes, len(self.inputs))}
        shapes: dict[str, tuple[int, ...]] = {
            name: special.get(name, (genes,)) for name in Parameters._fields
        }
        return shapes | {"D": (1,)} if self.diffusion_schedule in "AC" else shapes


def read(source: str | os.PathLike[str]) -> Circuit:
    """Read a circuit from a path, from the name of a public file, or "example" for the bundled one."""
    path = resolve_path(source)
    try:
        return parse(path.read_text(encoding="utf-8-sig"), Path(source).name)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise dmeta.InputError(f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise dmeta.InputError(f"Cannot read {path}: {error.strerror}.") from None


def parse(text: str, name: str) -> Circuit:
    """Read a circuit from the text of a file."""
    sections = Sections(text, name)
    header = _parse_header(sections.require("problem"))
    stored = {
        key: _parse_parameters(found, header) for key in ("input", "eqparms") if (found := sections.get(key))
    }
    if not stored:
        sections.require("input")
    genotype_section = sections.require("genotypes")
    genotypes = [
        _parse_genotype(sections, genotype_section, line, header)
        for line in genotype_section.lines
        if line.text[0] != "#"
    ]
    if not any((frame.values != MISSING).any() for genotype in genotypes for frame in genotype.facts):
        raise genotype_section.make_error(None, "no genotype has any facts")
    strength, lower, upper = _parse_limits(sections.require("limits"), header)
    tweak = _parse_parameters(sections.require("tweak"), header, flags=True)
    circuit = Circuit(
        name=name,
        text=text,
        genes=header.genes,
        inputs=header.inputs,
        timetable=header.timetable,
        diffusion_schedule=header.diffusion_schedule,
        genotypes=genotypes,
        stored=stored,
        free=tweak.holding(tweak.flat() == 1),
        lower=lower,
        upper=upper,
        penalty_strength=strength,
        scales=_compute_scales(sections, genotypes, header),
        **parse_settings(sections),
    )
    reject_delay_model(circuit, sections)
    return circuit


def _parse_header(section: Section) -> _Header:
    if len(section.lines) != 14:
        raise section.make_error(
            None, f"expected 7 labels, each followed by its value, found {len(section.lines)} lines"
        )
    genes, inputs, gene_letters, input_letters, divisions, nuclei, schedule = section.lines[1::2]

    def parse_count(line: Line, description: str, low: int, high: int) -> int:
        value = section.parse_number(line, line.text)
        if value % 1 or not low <= value <= high:
            raise section.make_error(
                line, f"the number of {description} must be from {low} to {high}, not {line.text}"
            )
        return int(value)

    def parse_letters(line: Line, number: int, description: str) -> str:
        found = "".join(line.text.split()) if number else ""
        if not len(found) == len(set(found)) == number:
            raise section.make_error(
                line, f"expected {number} different letters, one per {description}, not {found!r}"
            )
        return found

    if schedule.text not in ("A", "B", "C", "D"):
        raise section.make_error(
            schedule, f"diffusion schedule {schedule.text!r} is not supported; use A, B, C or D"
        )
    return _Header(
        parse_letters(gene_letters, parse_count(genes, "genes", 1, 1000), "gene"),
        parse_letters(input_letters, parse_count(inputs, "external inputs", 0, 1000), "external input"),
        TIMETABLES[parse_count(divisions, "divisions", 0, len(TIMETABLES) - 1)],
        parse_count(nuclei, "nuclei", 1, 2 ** (LAST_CYCLE - 1)),
        schedule.text,
    )


def _parse_groups(
    section: Section,
    lines: list[Line],
    shapes: dict[str, tuple[int, ...]],
    parse_row: Callable[[Line, int, str], list],
) -> dict[str, np.ndarray]:
    """Parse `lines` into the parameter groups of `shapes`, one matrix row per line."""
    remaining = iter(lines)
    groups = {}
    for name, shape in shapes.items():
        rows = []
        for _ in range(math.prod(shape[:-1]) if shape[-1] else 0):
            line = next(remaining, None)
            if line is None:
                reason = f"the section ends before the values of {name}, so a line is missing or malformed"
                raise section.make_error(Line(section.last, ""), reason)
            rows.append(parse_row(line, shape[-1], name))
        groups[name] = np.array(rows, dtype=float)
    if extra := next(remaining, None):
        raise section.make_error(extra, "there are more lines of values than the sizes in $problem require")
    return groups


def _parse_parameters(section: Section, header: _Header, flags: bool = False) -> Parameters:
    def parse_row(line: Line, count: int, name: str) -> list[float]:
        values = section.parse_numbers(line, count, f"the values of {name}")
        if flags and not set(values) <= {0, 1}:
            raise section.make_error(line, "expected only 0 (fixed) and 1 (free)")
        return values

    shapes = header.get_shapes()
    groups = _parse_groups(section, section.get_numeric_lines(len(header.genes)), shapes, parse_row)
    return Parameters(**{name: groups[name].reshape(shape) for name, shape in shapes.items()})


def _parse_limits(section: Section, header: _Header) -> tuple[float, Parameters, Parameters]:
    """Return the penalty strength (0 for none), and the lower and upper limits."""
    numeric = section.get_numeric_lines(0)
    lines = [
        line for line in section.lines if line in numeric or re.match(r"N/A$|\(\s*[-+.0-9]", line.text, re.I)
    ]
    if not lines or lines[0].text.startswith("("):
        raise section.make_error(
            lines[0] if lines else None, "expected the penalty's strength, or N/A, first"
        )
    strength = 0.0 if lines[0].text.upper() == "N/A" else section.parse_number(lines[0], lines[0].text)
    if lines[0] in numeric and not 0 < strength < 0.5:
        raise section.make_error(lines[0], "the penalty's strength must lie between 0 and 0.5, or be N/A")

    def parse_row(line: Line, count: int, name: str) -> list[list[float]]:
        found = _RANGE.findall(line.text)
        if len(found) != count or _RANGE.sub("", line.text).strip():
            raise section.make_error(line, f"expected {count} ranges like (0.5, 20) for {name}")
        ranges = [[section.parse_number(line, token) for token in pair] for pair in found]
        for low, high in ranges:
            if low > high:
                raise section.make_error(line, f"the range ({low:g}, {high:g}) of {name} is empty")
            if (name == "half_life" and low <= 0) or (name == "D" and low < 0):
                raise section.make_error(line, f"the range of {name} cannot start at {low:g}")
        return ranges

    shapes = header.get_shapes()
    ranged = {name: shape for name, shape in shapes.items() if not (strength and name in PENALISED)}
    range_lines = [line for line in lines[1:] if line.text.upper() != "N/A"]
    if strength and len(range_lines) > len(ranged):
        raise section.make_error(
            range_lines[1], "with a penalty, only R, D, the half-lives and the delays have ranges"
        )
    groups = _parse_groups(section, range_lines, ranged, parse_row)
    limits = [
        groups[name].reshape(*shape, 2) if name in groups else np.full((*shape, 2), (-np.inf, np.inf))
        for name, shape in shapes.items()
    ]
    return (
        strength,
        Parameters(*(pair[..., 0] for pair in limits)),
        Parameters(*(pair[..., 1] for pair in limits)),
    )


def _parse_genotype(sections: Sections, genotype_section: Section, line: Line, header: _Header) -> Genotype:
    *names, letters = line.text.split()
    if len(names) not in (5, 6):
        reason = (
            "expected the names of bias, facts, bcd, history, inputs and optionally weights, then letters"
        )
        raise genotype_section.make_error(line, reason)
    genes = len(header.genes)
    if len(letters) != genes or not set(letters) <= set("WRST"):
        raise genotype_section.make_error(
            line, f"the genotype must be {genes} of the letters W, R, S and T, not {letters!r}"
        )

    def get_table(position: int) -> Section:
        return sections.require(names[position], (genotype_section, line))

    bicoid = _parse_bicoid(get_table(2), header)
    facts = _parse_facts(get_table(1), header, bicoid)
    return Genotype(
        letters,
        bias=_parse_bias(get_table(0), genes, bicoid[header.timetable.cycles[0]].lineages),
        facts=facts,
        weights=_parse_weights(get_table(5), facts) if len(names) == 6 else None,
        inputs=_parse_inputs(get_table(4), len(header.inputs), bicoid) if header.inputs else [],
        bicoid=bicoid,
    )


def _format_lineages(lineages: range) -> str:
    return f"lineages {lineages[0]} to {lineages[-1]}"


def _contains_both(lineages: range, first: int, last: int) -> bool:
    return first in lineages and last in lineages


def _parse_bicoid(section: Section, header: _Header) -> dict[int, Frame]:
    by_cycle = {get_cycle(frame.lineages[0]): frame for frame in section.parse_frames(1, has_time=False)}
    starts = dict(zip(by_cycle, section.frame_lines))
    cycles = header.timetable.cycles
    for cycle in cycles:
        if cycle not in by_cycle:
            raise section.make_error(
                None, f"there are no nuclei of cycle {cycle} (lineages from {2 ** (cycle - 1)})"
            )
    if (found := len(by_cycle[LAST_CYCLE].lineages)) != header.nuclei:
        raise section.make_error(
            starts[LAST_CYCLE], f"cycle 14 has {found} nuclei, but $problem says {header.nuclei}"
        )
    for cycle in cycles[1:]:
        daughters, mothers = by_cycle[cycle].lineages, by_cycle[cycle - 1].lineages
        if mothers != range(daughters[0] // 2, daughters[-1] // 2 + 1):
            raise section.make_error(
                starts[cycle],
                f"{_format_lineages(daughters)} are not the daughters of {_format_lineages(mothers)}",
            )
    return by_cycle


def _parse_bias(section: Section, genes: int, nuclei: range) -> Frame:
    frames = section.parse_frames(genes)
    for frame, line in zip(frames, section.frame_lines):
        if frame.time != 0:
            raise section.make_error(
                line, f"a bias at time {frame.time:g} is not supported, only one at time 0"
            )
        if frame.lineages != nuclei:
            raise section.make_error(
                line, f"expected {_format_lineages(nuclei)}, found {_format_lineages(frame.lineages)}"
            )
    return frames[0]


def _parse_facts(section: Section, header: _Header, bicoid: dict[int, Frame]) -> list[Frame]:
    frames = section.parse_frames(len(header.genes))
    for (time, lineages, _), line in zip(frames, section.frame_lines):
        cycle = get_cycle(lineages[0])
        if cycle not in header.timetable.cycles or not _contains_both(
            bicoid[cycle].lineages, lineages[0], lineages[-1]
        ):
            raise section.make_error(
                line, f"{_format_lineages(lineages)} are not all among the nuclei of the bcd table"
            )
        start, end = header.timetable.get_time_span(cycle)
        if not start <= time <= end:
            raise section.make_error(
                line, f"cycle {cycle} lasts from {start:g} to {end:g}, but the time is {time:g}"
            )
    return frames


def _parse_weights(section: Section, facts: list[Frame]) -> list[Frame]:
    frames = section.parse_frames(facts[0].values.shape[1])
    for frame, fact, line in zip(frames, facts, section.frame_lines):
        if frame[:2] != fact[:2]:
            raise section.make_error(
                line,
                f"expected the rows of the facts: {_format_lineages(fact.lineages)} at time {fact.time:g}",
            )
    if len(frames) != len(facts):
        raise section.make_error(
            None, f"there are weights for {len(frames)} times, but facts for {len(facts)}"
        )
    return frames


def _parse_inputs(section: Section, inputs: int, bicoid: dict[int, Frame]) -> list[Frame]:
    frames = section.parse_frames(inputs)
    if frames[0].time > 0:
        raise section.make_error(section.frame_lines[0], "the external inputs must start at time 0 or before")
    final = bicoid[LAST_CYCLE].lineages
    for previous, frame, line in zip([None, *frames], frames, section.frame_lines):
        generations = LAST_CYCLE - get_cycle(frame.lineages[0])
        required = range(final[0] >> generations, (final[-1] >> generations) + 1)
        if frame.time >= 0 and not _contains_both(frame.lineages, required[0], required[-1]):
            raise section.make_error(
                line, f"expected {_format_lineages(required)}, found {_format_lineages(frame.lineages)}"
            )
        if previous and previous.time == frame.time:
            raise section.make_error(line, f"time {frame.time:g} has inputs for two cycles")
    return frames


def _compute_scales(sections: Sections, genotypes: list[Genotype], header: _Header) -> np.ndarray:
    """Return the highest level of each regulator, over the data and the optional penalty tables."""

    def compute_maxima(frames: list[Frame], prefix: str, columns: int, has_time: bool = True) -> np.ndarray:
        for key in [*range(len(genotypes)), *(genotype.letters for genotype in genotypes)]:
            if columns and (section := sections.get(f"{prefix}penalty_data.{key}")):
                frames = frames + section.parse_frames(columns, has_time)
        return np.vstack([np.zeros(columns), *(frame.values for frame in frames)]).max(axis=0)

    genes = compute_maxima(
        [frame for genotype in genotypes for frame in genotype.facts], "", len(header.genes)
    )
    inputs = compute_maxima(
        [frame for genotype in genotypes for frame in genotype.inputs], "external_", len(header.inputs)
    )
    bicoid = compute_maxima(
        [frame for genotype in genotypes for frame in genotype.bicoid.values()], "maternal_", 1, False
    )
    return np.concatenate([genes, inputs, bicoid, [1.0]])
