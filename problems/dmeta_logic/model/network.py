"""Species and the gates that regulate them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

# In a sequence of "+", the last separates two names; the others are part of a name, as in Ca2+.
NAME_SEPARATOR = r"\+(?!\s*(?:\+|$))"


class Literal(NamedTuple):
    """A species or its negation."""

    species: str
    negated: bool = False

    def __str__(self) -> str:
        return f"!{self.species}" if self.negated else self.species


class Edge(NamedTuple):
    """A signed edge from a literal to a species or an AND connector."""

    source: Literal
    target: str


@dataclass(frozen=True)
class Gate:
    """An AND of literals with one output species, named like ``A+!B=C``."""

    literals: tuple[Literal, ...]
    output: str

    @property
    def name(self) -> str:
        return f"{'+'.join(map(str, self.literals))}={self.output}"

    @property
    def meaning(self) -> tuple[frozenset[Literal], str]:
        """A hashable key that is equal for gates that differ only in the order of their literals."""
        return frozenset(self.literals), self.output

    @property
    def inputs(self) -> list[str]:
        return [literal.species for literal in self.literals]

    @property
    def edges(self) -> list[Edge]:
        """One edge from each literal to `output`."""
        return [Edge(literal, self.output) for literal in self.literals]

    @classmethod
    def parse(cls, name: str) -> Self:
        """Parse a gate name such as ``A+!B=C``."""
        inputs, _, output = name.partition("=")
        texts = [text.strip() for text in re.split(NAME_SEPARATOR, inputs)]
        return cls(
            tuple(Literal(text.removeprefix("!"), text.startswith("!")) for text in texts), output.strip()
        )


@dataclass(frozen=True)
class Network:
    """Ordered species and gates. A species is the OR of its selected gates."""

    species: tuple[str, ...]
    gates: tuple[Gate, ...]
    notes: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """What the reader skipped or assumed."""

    @classmethod
    def of(cls, gates: Sequence[Gate]) -> Self:
        """Build the network of `gates`, with inputs listed before the species that are only outputs."""
        names = [name for gate in gates for name in gate.inputs] + [gate.output for gate in gates]
        return cls(tuple(dict.fromkeys(names)), tuple(gates))

    def select(self, bits: Iterable[int]) -> Network:
        """Return the network with all species and the gates whose entry in `bits` is set."""
        return Network(self.species, tuple(gate for gate, bit in zip(self.gates, bits, strict=True) if bit))


def iter_edges(network: Network) -> Iterator[tuple[Edge, Gate]]:
    """Yield each edge with its gate. A gate with several literals gets a connector node and1, and2, ..."""
    connector_count = 0
    for gate in network.gates:
        if len(gate.literals) == 1:
            yield gate.edges[0], gate
        else:
            connector_count += 1
            for literal in gate.literals:
                yield Edge(literal, f"and{connector_count}"), gate
            yield Edge(Literal(f"and{connector_count}"), gate.output), gate


def group_gates_by_output(network: Network) -> dict[str, list[Gate]]:
    """Map every species to the gates whose output it is."""
    gates: dict[str, list[Gate]] = {name: [] for name in network.species}
    for gate in network.gates:
        gates[gate.output].append(gate)
    return gates


def make_always_on_gates(name: str) -> list[Gate]:
    """Return the gates of the tautology ``X = X OR NOT X``, which represents the constant 1."""
    return [Gate((Literal(name, negated),), name) for negated in (False, True)]


def find_always_on_species(network: Network) -> set[str]:
    """Return the species that have both gates of `make_always_on_gates`."""
    self_loops = {gate for gate in network.gates if gate.inputs == [gate.output]}
    return {gate.output for gate in self_loops if self_loops.issuperset(make_always_on_gates(gate.output))}
