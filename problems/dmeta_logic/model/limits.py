"""Size limits, which reject an oversized input before it exhausts memory."""

import dmeta

MAX_FILE_BYTES = 20_000_000
MAX_SPECIES = 5_000
MAX_GATES = 50_000
MAX_CONDITIONS = 10_000
MAX_VALUES = 2_000_000
MAX_PREDICTIONS = 50_000_000


def require_at_most(source: str, count: int, limit: int, unit: str) -> None:
    """Raise InputError if `count` exceeds `limit`."""
    if count > limit:
        raise dmeta.InputError(f"{source} has {count:,} {unit}; the limit is {limit:,}.")
