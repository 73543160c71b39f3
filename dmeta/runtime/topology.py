"""The migration graph."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from dmeta.errors import InputError, suggest

TOPOLOGY_NAMES = ("all", "ring", "none")


@dataclasses.dataclass(frozen=True)
class Topology:
    name: str
    island_count: int
    links: tuple[tuple[int, ...], ...] | None  # each island's receivers; None means all other islands

    @staticmethod
    def parse(topology: Any, islands: int) -> Topology:
        """Parse a name, or a networkx graph whose nodes, in their order, are the islands."""
        if hasattr(topology, "adjacency"):
            if len(topology) != islands:
                raise InputError(f"The topology has {len(topology)} nodes, but there are {islands} islands.")
            is_numbered = set(topology) == set(range(islands))
            nodes = list(range(islands) if is_numbered else topology)
            index = {node: island for island, node in enumerate(nodes)}
            links = (sorted(index[other] for other in topology.adj[node] if other != node) for node in nodes)
            return Topology("graph", islands, tuple(map(tuple, links)))
        if not isinstance(topology, str) or topology not in TOPOLOGY_NAMES:
            hint = suggest(str(topology), TOPOLOGY_NAMES)
            raise InputError(
                f"topology must be one of {TOPOLOGY_NAMES} or a networkx graph, not {topology!r}.{hint}"
            )
        if topology == "none" or islands == 1:
            return Topology("none", islands, ((),) * islands)
        if topology == "ring":
            return Topology("ring", islands, tuple(((island + 1) % islands,) for island in range(islands)))
        return Topology("all", islands, None)

    @property
    def is_connected(self) -> bool:
        """Whether any island sends to another."""
        return self.links is None or any(self.links)

    def get_receivers(self, island: int) -> Sequence[int]:
        if self.links is None:
            return [*range(island), *range(island + 1, self.island_count)]
        return self.links[island]

    def describe(self) -> Any:
        return self.links if self.name == "graph" else self.name
