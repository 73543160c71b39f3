"""Write parameters into a circuit file, preserving its other sections."""

import os
from pathlib import Path

import numpy as np

from dmeta_circuit.circuit import Circuit, Parameters
from dmeta_circuit.sections import Sections
from dmeta_circuit.settings import SETTINGS_SECTION, format_settings

LABELS = {
    "R": "promoter_strengths:",
    "T": "genetic_interconnect_matrix:",
    "E": "external_input_strengths:",
    "m": "maternal_connection_strengths:",
    "h": "promoter_thresholds:",
    "D": "diffusion_parameter(s):",
    "half_life": "protein_half_lives:",
    "tau": "translational_transcriptional_delays:",
}


def format_parameters(parameters: Parameters) -> list[str]:
    """Format `parameters` at full precision, because a bistable circuit is sensitive to rounding."""
    lines = []
    for name, group in parameters._asdict().items():
        rows = [" ".join(f"{value!r:>22}" for value in row) for row in np.atleast_2d(group).tolist()]
        lines += [LABELS[name], *(rows if group.size else ["N/A"])]
    return lines


def _replace_section(text: str, name: str, lines: list[str], after: str) -> str:
    """Return `text` with `lines` as the section `name`. A new section follows the section `after`."""
    file_lines, sections = text.split("\n"), Sections(text, name)
    section_lines = [f"${name}", *lines, "$$"]
    if existing := sections.get(name):
        file_lines[existing.first - 1 : existing.last] = section_lines
    elif lines:
        index = sections.require(after).last
        file_lines[index:index] = ["", *section_lines]
    return "\n".join(file_lines)


def write(circuit: Circuit, parameters: Parameters, path: str | os.PathLike[str]) -> Path:
    """Save the circuit's file with `parameters` as its `$eqparms`, and record `circuit.regulation`."""
    parameters = circuit.parameters(parameters)
    text = _replace_section(circuit.text, "eqparms", format_parameters(parameters), after="input")
    text = _replace_section(text, SETTINGS_SECTION, format_settings(circuit, parameters), after="eqparms")
    path = Path(path)
    path.write_text(text, encoding="utf-8")
    return path
