"""Convert Boolean rules to gates through their disjunctive normal form."""

from collections.abc import Iterable

import dmeta
from dmeta_logic.model.network import Gate, Literal, make_always_on_gates

MAX_TERMS = 5_000
MAX_LITERAL_OPERATIONS = 2_000_000

#: A disjunction of conjunctions: [] is false and [()] is true.
type Terms = list[tuple[Literal, ...]]


class TermBuilder:
    """Combines terms, and raises InputError when one file's rules exceed the size limits."""

    def __init__(self) -> None:
        self.subject = "The rule"
        """The start of an error message: the location and the species of the current rule."""
        self._operation_count = 0

    def make_error(self, reason: str) -> dmeta.InputError:
        return dmeta.InputError(f"{self.subject} {reason}.")

    def disjoin(self, operands: Iterable[Terms]) -> Terms:
        terms = [term for operand in operands for term in operand]
        self._operation_count += 1 + sum(map(len, terms))
        if self._operation_count > MAX_LITERAL_OPERATIONS:
            raise self.make_error("is too large to convert to gates")
        return list({frozenset(term): term for term in terms}.values())

    def conjoin(self, operands: Iterable[Terms]) -> Terms:
        terms: Terms = [()]
        for operand in operands:
            if len(terms) * len(operand) > MAX_TERMS:
                raise self.make_error(f"would need more than {MAX_TERMS:,} gates")
            products = self.disjoin([[tuple(dict.fromkeys(a + b)) for a in terms for b in operand]])
            terms = [term for term in products if len({literal.species for literal in term}) == len(term)]
        return terms


def build_gates(terms: Terms, target: str) -> list[Gate]:
    """Return one gate for each term. ``X = X``, which marks an input of the model, gives none."""
    if () in terms:
        return make_always_on_gates(target)
    return [] if terms == [(Literal(target),)] else [Gate(term, target) for term in terms]
