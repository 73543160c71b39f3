"""Networks as signed edges with AND connectors: SIF files and networkx graphs."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import dmeta
from dmeta_logic.io.text import format_list, read_text
from dmeta_logic.model import limits
from dmeta_logic.model.network import Edge, Gate, Literal, Network, iter_edges

CONNECTOR = re.compile(r"and\d+", re.IGNORECASE)
# Single spaces may separate words, and a final + is allowed, as in Ca2+.
SPECIES_NAME = re.compile(r"[^\s!+=#\"\x00-\x1f](?:[^\s+=\x00-\x1f]| (?=[^\s+=#]))*+\+*")
IS_NEGATIVE = {"1": False, "+1": False, "1.0": False, "-1": True, "-1.0": True, "\N{MINUS SIGN}1": True}
WEIGHT = re.compile(r"[+\-\N{MINUS SIGN}]?(\d++[.,]?\d*+|[.,]\d+)(e[+-]?\d+)?%?|#?N/?A|NaN", re.IGNORECASE)
SOURCE_HEADING = re.compile(r"source|from\b|regulator|(node|gene|protein|species)[ _]?[1a]$", re.IGNORECASE)
SIGN_HEADING = re.compile(r"interaction|sign\b|relation|effect|edge|type|weight", re.IGNORECASE)


def read_sif(path: str | PathLike[str]) -> Network:
    """Read a network whose lines are ``source sign target``, with a sign of 1 or -1."""
    return parse_sif(read_text(Path(path)), str(path))


def parse_sif(text: str, source: str = "the network") -> Network:
    """Parse SIF text. `source` names it in error messages and notes."""
    lines = dict(enumerate(text.split("\n"), 1))
    records = {number: fields for number, line in lines.items() if (fields := _split_line(line))}
    notes = []
    has_attribute_columns = False
    if records and _is_header(records[first_number := min(records)]):
        has_attribute_columns = len(records.pop(first_number)) > 3
        notes.append(f"Skipped the header on line {first_number}.")
    sources = {fields[0] for fields in records.values()}
    known_names = sources | {fields[2] for fields in records.values() if len(fields) > 2}

    locations: dict[Edge, str] = {}
    isolated: dict[str, str] = {}
    attribute_lines = []
    for number, fields in records.items():
        location = f"{source}, line {number}"
        if "TR:" in lines[number] and "DV:" in lines[number]:
            raise dmeta.InputError(
                f"{location} is a MIDAS header. Give the network first, and then the data."
            )
        if len(fields) == 1 and len(re.findall("[,;]", fields[0])) < 2:
            isolated[validate_species_name(fields[0], location)] = location
            continue
        # A sign followed by a name, after the first target, is a second edge on the same line.
        is_joined = any(a in IS_NEGATIVE and not WEIGHT.fullmatch(b) for a, b in pairwise(fields[4:]))
        if len(fields) < 3 or (is_joined and not has_attribute_columns):
            raise dmeta.InputError(
                f"{location}: expected 'source sign target', separated by spaces or tabs, "
                f"but found {lines[number].strip()[:80]!r}."
            )
        targets = fields[2:]
        if len(targets) > 1 and (has_attribute_columns or _has_weight(targets, sources)):
            attribute_lines.append(number)
            del targets[1:]
        for target in targets:
            names = target.split() if _is_target_list(target, sources, known_names) else [target]
            if len(names) > 1:
                notes.append(f"Read {target!r} on line {number} as {len(names)} targets.")
            for name in names:
                locations.setdefault(_make_edge(fields[0], fields[1], name, location), location)
        limits.require_at_most(f"{location}: the network", len(locations), limits.MAX_GATES, "edges so far")

    connected = {name for edge in locations for name in (edge.source.species, edge.target)}
    for name, location in isolated.items():
        if name in connected:
            raise dmeta.InputError(f"{location}: {name!r} is followed by no sign and no target.")
    network = _build_network(locations, isolated, source)
    if attribute_lines:
        notes.append(
            "Ignored the weights or other attributes after the target, "
            f"on line{'s' * (len(attribute_lines) > 1)} {format_list(attribute_lines)}."
        )
    if spaced_names := [repr(name) for name in network.species if " " in name and name not in sources]:
        notes.append(f"Read as one species each: {format_list(spaced_names)}. Tabs separate several targets.")
    return replace(network, notes=tuple(f"{source}: {note}" for note in notes))


def convert_graph(graph: Any) -> Network:
    """Return the network of a directed networkx graph whose edges have a ``sign`` of 1 or -1."""
    if not graph.is_directed():
        raise dmeta.InputError("The graph must be directed: use a networkx DiGraph or MultiDiGraph.")
    locations = {}
    for source, target, sign in graph.edges(data="sign"):
        location = f"The graph's edge from {source!r} to {target!r}"
        if sign is None:
            raise dmeta.InputError(f"{location} has no 'sign' attribute. Set it to 1 or -1.")
        locations[_make_edge(str(source), str(sign), str(target), location)] = location
    nodes = [validate_species_name(str(node), "The graph") for node in graph]
    return _build_network(locations, nodes, "The graph")


def format_sif(network: Network) -> str:
    """Return the SIF text of a network. A species without edges has a line of its own, as in Cytoscape."""
    lines = [
        f"{source.species}\t{-1 if source.negated else 1}\t{target}"
        for (source, target), _ in iter_edges(network)
    ]
    connected = set(Network.of(network.gates).species)
    lines += [f'"{name}"' if " " in name else name for name in network.species if name not in connected]
    return "".join(f"{line}\n" for line in lines)


def validate_species_name(name: str, location: str) -> str:
    """Return `name`. Raise InputError if gate names could not represent it."""
    if not SPECIES_NAME.fullmatch(name):
        raise dmeta.InputError(
            f"{location}: {name[:80]!r} cannot name a species, since '!', '+' and '=' are operators in "
            "gate names. Write a negation as the sign -1, and an AND as a node called and1, and2, ..."
        )
    return name


def _split_line(line: str) -> list[str]:
    """Split at tabs if the sign is a tab-delimited field, as Cytoscape does; otherwise at any whitespace."""
    line = re.sub(r"(^|\s)#(?!N/A).*", "", line).strip()
    fields = [" ".join(field.strip(' "').split()) for field in line.split("\t") if field.strip()]
    if len(fields) >= 3 and " " in fields[2]:
        first_word, *other_words = fields[2].split()
        if all(WEIGHT.fullmatch(word) and not word.isdigit() for word in other_words):
            fields[2:3] = [first_word, *other_words]
    if len(fields) >= 3 and (fields[1] in IS_NEGATIVE or _is_header(fields)):
        return fields
    return [word.strip('"') for word in re.findall(r'"[^"]*"(?!\S)|\S+', line)]


def _is_header(fields: list[str]) -> bool:
    if len(fields) < 3 or fields[1] in IS_NEGATIVE:
        return False
    return bool(SOURCE_HEADING.match(fields[0]) or SIGN_HEADING.match(fields[1]))


def _has_weight(targets: list[str], sources: Collection[str]) -> bool:
    """Return whether a field after the first target is a number that does not identify a species."""
    has_numeric_ids = targets[0].isdigit()
    return any(
        field in IS_NEGATIVE or not (field in sources or (has_numeric_ids and field.isdigit()))
        for field in filter(WEIGHT.fullmatch, targets[1:])
    )


def _is_target_list(field: str, sources: Collection[str], known_names: Collection[str]) -> bool:
    """Return whether `field` consists of species that also occur elsewhere in the file."""
    return " " in field and field not in sources and all(word in known_names for word in field.split())


def _make_edge(source: str, sign: str, target: str, location: str) -> Edge:
    if sign not in IS_NEGATIVE:
        raise dmeta.InputError(
            f"{location}: the sign must be 1 (activates) or -1 (inhibits), not {sign[:80]!r}."
        )
    if CONNECTOR.fullmatch(source) and (IS_NEGATIVE[sign] or CONNECTOR.fullmatch(target)):
        raise dmeta.InputError(
            f"{location}: the AND node {source!r} must lead to a species, with the sign 1."
        )
    literal = Literal(validate_species_name(source, location), IS_NEGATIVE[sign])
    return Edge(literal, validate_species_name(target, location))


def _build_network(locations: dict[Edge, str], other_names: Iterable[str], source: str) -> Network:
    """Replace connectors by AND gates. `locations` maps each edge to its location, for error messages."""
    nodes = dict.fromkeys(
        [*(edge.source.species for edge in locations), *(edge.target for edge in locations)]
    )
    connectors = dict.fromkeys(filter(CONNECTOR.fullmatch, nodes))
    species = tuple(name for name in nodes | dict.fromkeys(other_names) if not CONNECTOR.fullmatch(name))
    if not species:
        raise dmeta.InputError(f"{source} is empty: expected lines of the form 'source sign target'.")
    limits.require_at_most(source, len(species), limits.MAX_SPECIES, "species")

    gates = []
    incoming, outgoing = defaultdict(list), defaultdict(list)
    for edge in locations:
        if edge.target in connectors:
            incoming[edge.target].append(edge)
        elif edge.source.species in connectors:
            outgoing[edge.source.species].append(edge)
        else:
            gates.append(Gate((edge.source,), edge.target))
    for name in connectors:
        if not incoming[name] or not outgoing[name]:
            location = locations[(incoming[name] + outgoing[name])[0]]
            raise dmeta.InputError(f"{location}: the AND node {name!r} needs both inputs and an output.")
        literals = tuple(edge.source for edge in incoming[name])
        gates += [Gate(literals, edge.target) for edge in outgoing[name]]
    literal_count = sum(len(gate.literals) for gate in gates)
    limits.require_at_most(source, literal_count, limits.MAX_GATES, "gate inputs")
    return Network(species, tuple(gates))
