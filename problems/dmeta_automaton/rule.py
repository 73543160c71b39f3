"""The update rule, as Boolean operations on bit planes. Both engines use it."""

from typing import Any

from dmeta.jit import kernel

PARAMETERS = (
    *("join_ES", "join_EP", "join_EI", "join_SW"),
    *("break_ES", "break_EP", "break_EI", "break_SW"),
    *("ES_to_EP", "EP_to_ES"),
)
EVENT_COUNT = len(PARAMETERS)

# A cell is four bits: two that encode its guest, then one for each host. A complex has a guest and a host.
PLANE_COUNT = 4
VOID, S, P, I, E, W = 0, 1, 2, 3, 4, 8  # noqa: E741
CODES = {"void": VOID, "S": S, "P": P, "I": I, "E": E, "W": W}
CODES |= {"ES": E | S, "EP": E | P, "EI": E | I, "SW": S | W}

#: Probabilities are rounded to this many binary digits.
PRECISION = 16


@kernel
def quantise_probability(probability: float) -> int:
    """Round `probability` to an integer from 0 to 2**PRECISION."""
    return int(probability * 2**PRECISION + 0.5)


@kernel(forceinline=True)
def apply_rule(centre: Any, near: Any, far: Any, events: Any) -> tuple[Any, Any, Any]:
    """Return the states of three collinear cells after a visit to `centre`.

    A cell is a tuple of four planes. `events` has one plane per event, whose bits are set with the
    probability of that event. Each bit belongs to a different lattice.
    """
    join_es, join_ep, join_ei, join_sw, break_es, break_ep, break_ei, break_sw, es_to_ep, ep_to_es = events
    low, high, enzyme, water = centre
    guest, host = low | high, enzyme | water
    vacant = ~(near[0] | near[1] | near[2] | near[3])

    bound = guest & host
    transitions = enzyme & ((low & ~high & es_to_ep) | (high & ~low & ep_to_es))
    guest_breaks = (low & ((high & break_ei) | (~high & break_es))) | (~low & break_ep)
    breaks = bound & ((water & break_sw) | (~water & guest_breaks))

    partner = near | (far & vacant)
    partner_guest, partner_host = partner[0] | partner[1], partner[2] | partner[3]
    is_compatible = (guest ^ host) & (guest ^ partner_guest) & (host ^ partner_host)
    pair_low, pair_high, _, pair_water = centre | partner
    guest_joins = (pair_low & ((pair_high & join_ei) | (~pair_high & join_es))) | (~pair_low & join_ep)
    joins = is_compatible & ((pair_water & ~pair_high & join_sw) | (~pair_water & guest_joins))

    guest_leaves = (vacant & ~transitions) | joins
    host_leaves = guest_leaves & ~breaks
    joins_far = joins & vacant
    guest_to_near, host_to_near = guest_leaves ^ joins_far, host_leaves ^ joins_far
    # S and P differ in both guest planes.
    converted = (low ^ transitions, high ^ transitions, enzyme, water)
    return (
        converted ^ (centre & (guest_leaves, guest_leaves, host_leaves, host_leaves)),
        near | (centre & (guest_to_near, guest_to_near, host_to_near, host_to_near)),
        far | (centre & joins_far),
    )
