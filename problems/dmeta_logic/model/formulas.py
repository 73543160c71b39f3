"""Format a model as one Boolean rule for each species."""

from collections.abc import Callable

from dmeta_logic.model.network import Gate, Literal, Network, group_gates_by_output, make_always_on_gates


def rules(model: Network) -> list[str]:
    """Return lines like ``Mek = Raf OR (Erk AND NOT Akt)`` for the species with a gate, upstream first."""

    def format_literal(literal: Literal) -> str:
        return f"{'NOT ' * literal.negated}{literal.species}"

    pending = {name: gates for name, gates in group_gates_by_output(model).items() if gates}
    lines = []
    while pending:
        ready = [
            name
            for name, gates in pending.items()
            if all(pending.keys().isdisjoint(gate.inputs) for gate in gates) or _is_always_on(gates)
        ]
        # If only cycles remain, start at the first pending species.
        for name in sorted(ready) or [next(iter(pending))]:
            lines.append(f"{name} = {format_formula(pending.pop(name), format_literal, ' AND ', ' OR ')}")
    return lines


def format_formula(
    gates: list[Gate], format_literal: Callable[[Literal], str], and_operator: str, or_operator: str
) -> str:
    """Return the disjunction of `gates`, which have one output; "1" if it is always on, "" without gates."""
    if _is_always_on(gates):
        return "1"
    terms = []
    for gate in gates:
        term = and_operator.join(map(format_literal, gate.literals))
        terms.append(f"({term})" if len(gate.literals) > 1 and len(gates) > 1 else term)
    return or_operator.join(terms)


def _is_always_on(gates: list[Gate]) -> bool:
    return len(gates) == 2 and set(gates) == set(make_always_on_gates(gates[0].output))
