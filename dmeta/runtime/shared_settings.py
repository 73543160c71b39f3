"""Send an island's settings with its migrants, as extra columns of `f`: its index, then the settings."""

from typing import TYPE_CHECKING

import numpy as np

from dmeta.solutions import Solutions

if TYPE_CHECKING:
    from dmeta.runtime.island import Island


def attach_settings(migrant: Solutions, sender: Island) -> Solutions:
    """Add the columns to one migrant. All islands add equally many, so that migrants can be joined."""
    count = max(algorithm.shared_setting_count for algorithm in sender.config.algorithms)
    if not count:
        return migrant
    settings = sender.algorithm.export_settings(sender.state)
    return migrant._replace(
        f=np.array([[*migrant.f[0], sender.index, *settings, *[0] * (count - len(settings))]])
    )


def deliver_settings(migrants: Solutions, receiver: Island) -> Solutions:
    """Pass on the settings of senders with the receiver's algorithm, and return the plain migrants."""
    objectives, algorithms = receiver.problem.objectives, receiver.config.algorithms
    plain = migrants._replace(f=migrants.f[:, :objectives].copy())
    if migrants.f.shape[1] > objectives and (count := receiver.algorithm.shared_setting_count):
        for row, columns in enumerate(migrants.f[:, objectives:]):
            if type(algorithms[int(columns[0])]) is type(algorithms[receiver.index]):
                receiver.algorithm.import_settings(receiver.state, plain.take([row]), columns[1 : 1 + count])
    return plain
