"""Convert the stored snapshot of an island to the current schema."""

from collections.abc import Mapping, Sequence

from dmeta.errors import InputError
from dmeta.schema import Migration, NamedArrays, migrate_arrays

#: The migrations of the arrays under `island.`, which the runtime owns.
ISLAND_MIGRATIONS = (
    Migration(
        renamed={
            "tally": "counters",
            "out": "objective_outputs",
            "first": "reference_solution",
            "walked": "local_search_count",
            "last_gain": "last_improvement_count",
            "sent": "sent_version",
            "mark": "round_end_count",
            "size": "batch_size",
            "given": "initial_row_count",
            "scored": "evaluated_row_count",
            "seed": "batch_seed",
            "walk": "local_search_phase",
            "walker": "local_search_row",
            "records": "history_length",
            "bucket": "history_bucket",
        },
        convert=lambda stored, initial: (
            stored | {path: array for path, array in initial.items() if path.startswith("rollback.")}
        ),
    ),
    Migration(
        convert=lambda stored, initial: (
            stored | {path: array for path, array in initial.items() if path.startswith("front_progress.")}
        )
    ),
    Migration(
        convert=lambda stored, initial: stored | {path: initial[path] for path in ("pending", "worker_count")}
    ),
)


def get_schema_versions(migrations: Mapping[str, Sequence[Migration]]) -> dict[str, int]:
    """Return the current schema version of each snapshot prefix."""
    return {prefix: 1 + len(steps) for prefix, steps in migrations.items()}


def select_migrations(migrations: Sequence[Migration], stored_version: int) -> Sequence[Migration]:
    """Return the migrations after `stored_version`. Raise InputError if that version is unknown."""
    if not 1 <= stored_version <= 1 + len(migrations):
        raise InputError(f"State schema version {stored_version} requires a later release of dmeta.")
    return migrations[stored_version - 1 :]


def migrate_snapshot(
    stored: NamedArrays,
    stored_versions: Mapping[str, int],
    initial: NamedArrays,
    migrations: Mapping[str, Sequence[Migration]],
) -> NamedArrays:
    """Migrate each prefix of `stored`. `initial` is the snapshot of a newly started island."""
    stored = {_rename_prefix(path): array for path, array in stored.items()}
    migrated: NamedArrays = {}
    for prefix, steps in migrations.items():
        pending = select_migrations(steps, stored_versions.get(prefix, 1))
        if arrays := _select_prefix(stored, prefix):
            arrays = migrate_arrays(arrays, _select_prefix(initial, prefix), pending)
        migrated |= {f"{prefix}.{path}".removesuffix("."): array for path, array in arrays.items()}
    return migrated


def _rename_prefix(path: str) -> str:
    """Format version 1 stores the state of the local search under `walk`."""
    prefix, dot, rest = path.partition(".")
    return f"local_search{dot}{rest}" if prefix == "walk" else path


def _select_prefix(snapshot: NamedArrays, prefix: str) -> NamedArrays:
    paths = ((path.partition("."), array) for path, array in snapshot.items())
    return {rest: array for (first, _, rest), array in paths if first == prefix}
