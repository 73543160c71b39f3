"""The messages between the driver and a worker's actor, and their serialization."""

import dataclasses
import pickle
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle

from dmeta.errors import ClusterError, InputError
from dmeta.schema import NamedArrays

if TYPE_CHECKING:
    from dmeta.runtime.tasks import Completion, Task


def serialize_message(message: Any) -> bytes:
    """Dask changes the container types of what it transmits, so every message is sent as bytes."""
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


deserialize_message = pickle.loads


def serialize_user_code(value: Any) -> bytes:
    """Pickle user functions. If Dask unpickled them, a missing module would shut the worker down."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise InputError(f"The problem or algorithm cannot be sent to workers: {error}") from error


def deserialize_user_code(serialized: bytes) -> Any:
    try:
        return pickle.loads(serialized)
    except Exception as error:
        raise ClusterError(
            f"The workers cannot load the problem or algorithm ({type(error).__name__}: {error}). "
            "Install its module on them, or send it with client.upload_file()."
        ) from error


class VersionedSnapshot(NamedTuple):
    """An island's state, and the version of the driver's snapshot from which it derives."""

    version: int
    snapshot: NamedArrays


class TaskRequest(NamedTuple):
    task: Task
    target: float
    is_isolated: bool  # evaluate in a child process, so that a crash does not cost the worker
    is_confirmation: bool


class TaskReply(NamedTuple):
    task_id: int
    completion: Completion


@dataclasses.dataclass
class Command:
    """From the driver to a worker."""

    #: By assignment id: the state to continue from, or None to remove the island.
    snapshots: dict[int, VersionedSnapshot | None] = dataclasses.field(default_factory=dict)
    elapsed: float = 0.0
    #: The queue name of each island's worker, or None if unchanged.
    routes: list[str | None] | None = None
    thread_count: int = 1
    should_stop: bool = False


@dataclasses.dataclass
class Report:
    """From a worker to the driver. The ids are those of assignments."""

    snapshots: dict[int, VersionedSnapshot]
    registered_ids: set[int]
    removed_ids: list[int]
    is_stopped: bool
    error: BaseException | None
