"""Interventions on species that compression removed from a model's gates."""

import functools
from collections.abc import Collection, Mapping

from dmeta_logic.model.network import Edge, Gate, Literal, Network
from dmeta_logic.model.preprocessing import Preprocessed

#: A species that is on in every condition. The name is not valid in a network, so it cannot collide.
CONSTANT = "=1"


def clamp_compressed(model: Network, preprocessed: Preprocessed, clamped: Mapping[str, bool]) -> Network:
    """Return `model` with the compressed species in `clamped` fixed at their values.

    Each literal stands for paths of the original network. If the clamped species make those paths independent
    of their source, the literal is replaced by CONSTANT, which is appended to the species, or its negation.
    """

    def replace_literal(edge: Edge) -> Literal:
        # Compression preserves the sign, so a clamp leaves either the literal or a constant.
        values = {evaluate_paths(edge, preprocessed.origins[edge], clamped, is_on) for is_on in (False, True)}
        return edge.source if len(values) > 1 else Literal(CONSTANT, not values.pop())

    gates = tuple(Gate(tuple(map(replace_literal, gate.edges)), gate.output) for gate in model.gates)
    return Network((*model.species, CONSTANT), gates)


def evaluate_paths(
    edge: Edge, originals: Collection[Edge], clamped: Mapping[str, bool], source_value: bool
) -> bool:
    """Return the value that reaches `edge.target` over the paths in `originals` with the sign of `edge`."""

    @functools.cache
    def evaluate_species(name: str, is_negative: bool) -> bool | None:
        """Return the value of `name` over the paths of one sign from the source; None if there is no path."""
        if name == edge.source.species:
            return None if is_negative else source_value
        value = evaluate_inputs(name, is_negative)
        return None if value is None else clamped.get(name, value)

    def evaluate_inputs(name: str, is_negative: bool) -> bool | None:
        values = [
            value != source.negated
            for source, target in originals
            if target == name
            and (value := evaluate_species(source.species, is_negative != source.negated)) is not None
        ]
        return any(values) if values else None

    return bool(evaluate_inputs(edge.target, edge.source.negated))
