"""Read and write BoolNet rule files (.bnet)."""

import ast
import re
from collections.abc import Collection, Iterable
from os import PathLike
from pathlib import Path

import dmeta
from dmeta_logic.io.normal_form import TermBuilder, Terms, build_gates
from dmeta_logic.io.sif import CONNECTOR, validate_species_name
from dmeta_logic.io.text import read_text
from dmeta_logic.model import limits
from dmeta_logic.model.formulas import format_formula
from dmeta_logic.model.network import Gate, Literal, Network, group_gates_by_output

RESERVED_WORD = re.compile(
    r"all|any|maj|sum(is|gt|lt)|time(is|gt|lt)|true|false|targets|factors", re.IGNORECASE
)
HEADER = re.compile(r"targets?\s*,\s*(factors?|functions?)(\s*,\s*probabilities)?", re.IGNORECASE)
IDENTIFIER = re.compile(r"\w[\w.]*")
TOKEN = re.compile(rf"{IDENTIFIER.pattern}|&&|\|\||\S")
ORIGINAL_NAME = re.compile(r"^# (\w+) stands for (.+)$", re.MULTILINE)
CONSTANTS = {"0": "False", "1": "True", "false": "False", "true": "True"}
OPERATORS = {"!": "not", "&": "and", "&&": "and", "|": "or", "||": "or", "(": "(", ")": ")"}


def format_boolnet(model: Network, stimuli: Collection[str] = ()) -> str:
    """Return the model as BoolNet text. A stimulus keeps its value; any other species without a gate is 0."""
    ids = make_identifiers(model.species)

    def format_literal(literal: Literal) -> str:
        return f"{'!' * literal.negated}{ids[literal.species]}"

    lines = ["targets, factors"]
    for name, gates in group_gates_by_output(model).items():
        formula = format_formula(gates, format_literal, " & ", " | ") or (
            ids[name] if name in stimuli else "0"
        )
        lines.append(f"{ids[name]}, {formula}")
    lines += [f"# {id_} stands for {name}" for name, id_ in ids.items() if id_ != name]
    return "".join(f"{line}\n" for line in lines)


def make_identifiers(names: Iterable[str]) -> dict[str, str]:
    """Map each name to a distinct BoolNet and SBML identifier. A valid identifier maps to itself."""
    ids = {name: re.sub(r"\W", "_", name, flags=re.ASCII) for name in names}
    ids = {
        name: id_ if id_[0].isalpha() and not RESERVED_WORD.fullmatch(id_) else f"x{id_}"
        for name, id_ in ids.items()
    }
    used_ids = {name for name, id_ in ids.items() if id_ == name}
    for name in ids:
        if ids[name] != name:
            while ids[name] in used_ids:
                ids[name] += "_"
            used_ids.add(ids[name])
    return ids


def read_boolnet(path: str | PathLike[str]) -> Network:
    """Read ``target, formula`` lines. Each AND in a formula's disjunctive normal form is a gate."""
    return parse_boolnet(read_text(Path(path)), str(path))


def parse_boolnet(text: str, source: str = "the network") -> Network:
    """Parse BoolNet text. `source` names it in error messages."""
    original_names = {id_: name.strip() for id_, name in ORIGINAL_NAME.findall(text)}
    builder = TermBuilder()
    line_numbers: dict[str, int] = {}
    regulators: list[str] = []
    gates: list[Gate] = []
    for line_number, full_line in enumerate(text.split("\n"), 1):
        location = f"{source}, line {line_number}"
        line = full_line.partition("#")[0].strip()
        if not line or HEADER.fullmatch(line):
            continue
        identifier, _, formula = map(str.strip, line.partition(","))
        if not IDENTIFIER.fullmatch(identifier) or not formula:
            raise dmeta.InputError(f"{location}: expected 'target, formula', but found {line[:80]!r}.")
        target = original_names.get(identifier, identifier)
        builder.subject = f"{location}: the rule for {target!r}"
        if line_numbers.setdefault(target, line_number) != line_number:
            raise builder.make_error(
                f"repeats line {line_numbers[target]}; probabilistic networks are not read"
            )
        # A third column holds the rule's probability.
        terms, names = _parse_formula(re.sub(r",\s*1(\.0*)?$", "", formula), original_names, builder)
        for name in (target, *names):
            if CONNECTOR.fullmatch(validate_species_name(name, location)):
                raise builder.make_error(f"uses the name {name!r}, which is reserved for AND nodes")
        regulators += names
        gates += build_gates(terms, target)
        limits.require_at_most(source, len(gates), limits.MAX_GATES, "gates so far")
    species = tuple(dict.fromkeys([*line_numbers, *regulators]))
    if not species:
        raise dmeta.InputError(f"{source} is empty: expected lines of the form 'target, formula'.")
    limits.require_at_most(source, len(species), limits.MAX_SPECIES, "species")
    return Network(species, tuple(gates))


def _parse_formula(
    formula: str, original_names: dict[str, str], builder: TermBuilder
) -> tuple[Terms, list[str]]:
    """Return a formula's terms and species. Python's parser supplies the precedence; nothing is evaluated."""
    error = builder.make_error(f"is not a formula of names, 0, 1, !, &, | and parentheses: {formula[:80]!r}")
    names: dict[str, str] = {}
    tokens = []
    for token in TOKEN.findall(formula):
        if translation := OPERATORS.get(token) or CONSTANTS.get(token.lower()):
            tokens.append(translation)
        elif IDENTIFIER.fullmatch(token):
            tokens.append(f"v{len(names)}")
            names[tokens[-1]] = original_names.get(token, token)
        else:
            raise error

    def convert_node(node: ast.expr, truth_value: bool) -> Terms:
        match node:
            case ast.Name(id=variable):
                return [(Literal(names[variable], not truth_value),)]
            case ast.Constant(value=value):
                return [()] if value == truth_value else []
            case ast.UnaryOp(operand=operand):
                return convert_node(operand, not truth_value)
            case ast.BoolOp(op=operator, values=operands):
                combine = builder.conjoin if isinstance(operator, ast.And) == truth_value else builder.disjoin
                return combine(convert_node(operand, truth_value) for operand in operands)
        raise error

    try:
        return convert_node(ast.parse(" ".join(tokens), mode="eval").body, True), list(names.values())
    except SyntaxError, RecursionError, MemoryError:
        raise error from None
