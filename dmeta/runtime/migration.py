"""Select among pending migrants, of which only each sender's latest are kept."""

from dmeta.solutions import Solutions

type MigrantsBySender = dict[int, Solutions]

# With all-to-all exchange these limit what an island absorbs at once, for any island count.
MAX_BEST_SENDERS = 2
MAX_FRONT_SENDERS = 8


def get_sort_key(migrants: Solutions) -> tuple[float, float]:
    """Return the sort key of a single-objective migrant; lower is better."""
    return migrants.violation[0], migrants.f[0, 0]


def select_migrants(pending: MigrantsBySender, objectives: int) -> MigrantsBySender:
    """Keep the best migrants or, with several objectives, the most recent."""
    if objectives == 1:
        return dict(sorted(pending.items(), key=lambda entry: get_sort_key(entry[1]))[:MAX_BEST_SENDERS])
    return dict(list(pending.items())[-MAX_FRONT_SENDERS:])
