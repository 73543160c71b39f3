"""The checkpoints of a study's runs that are in progress."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dmeta.errors import InputError
from dmeta.files import replacing
from dmeta.optimize import select_check_evaluator
from dmeta.runtime import resume
from dmeta.runtime.config import RunConfig
from dmeta.runtime.island import Island
from dmeta.runtime.run import Run
from dmeta.storage.study import Cell

INTERRUPTION_REASONS = ("interrupted", "terminated", "workers_lost", "scheduler_lost")

log = logging.getLogger("dmeta")

#: The contents of checkpoint files, by file name.
type CheckpointFiles = dict[str, bytes]


@dataclasses.dataclass
class RunCheckpoints:
    """A directory with a checkpoint for each unfinished run. It exists only while it has one."""

    directory: Path
    #: The study's signature of each problem, so that no run evaluates its own.
    signatures: Mapping[str, Any]
    on_save: Callable[[], None] = lambda: None

    def open_checkpoint(self, cell: Cell) -> RunCheckpoint:
        return RunCheckpoint(self._get_path(cell), self.signatures.get(cell["problem"]), self.on_save)

    def read_files(self, cells: Iterable[Cell]) -> CheckpointFiles:
        return {path.name: path.read_bytes() for path in map(self._get_path, cells) if path.exists()}

    def write_files(self, files: CheckpointFiles) -> None:
        for name, content in files.items():
            self.directory.mkdir(exist_ok=True)
            with replacing(self.directory / name) as temporary_path:
                temporary_path.write_bytes(content)

    def delete_files(self, cell: Cell | None = None) -> None:
        """Delete the checkpoint of `cell`, or all of them."""
        with contextlib.suppress(OSError):
            for path in self.directory.glob("run-*.npz") if cell is None else [self._get_path(cell)]:
                path.unlink()
            self.directory.rmdir()

    def _get_path(self, cell: Cell) -> Path:
        digest = hashlib.sha256(json.dumps(cell, sort_keys=True).encode()).hexdigest()
        return self.directory / f"run-{digest[:16]}.npz"


class RunCheckpoint(resume.Checkpoint):
    """Writes nothing for a run that ends within the first save interval."""

    def __init__(self, path: Path, signature: dict[str, Any] | None, on_save: Callable[[], None]) -> None:
        super().__init__(path)
        self._signature, self._on_save = signature, on_save
        self._saved_count = 0

    def resume_run(self, config: RunConfig, client: Any) -> Run | None:
        """Return the stored run, or None if there is none that matches `config`."""
        if self.path.exists():
            signature, self._evaluator = self._signature, select_check_evaluator(config, client)
            try:
                return Run(*self.resume(config, is_seed_given=True))
            except InputError as error:
                log.warning("A run restarts. %s", str(error).partition(" It was left untouched")[0])
                self._signature = signature
        return None

    def save_initial_state(self, config: RunConfig, islands: Sequence[Island], seconds: float) -> None:
        self._saved_count = _count_evaluations(islands)
        self._next_save_time = time.monotonic() + resume.SAVE_INTERVAL_SECONDS

    def save(
        self, config: RunConfig, islands: Sequence[Island], seconds: float, stop_reason: str | None
    ) -> None:
        is_required = stop_reason is None or stop_reason in INTERRUPTION_REASONS or self.path.exists()
        if is_required and (count := _count_evaluations(islands)) > self._saved_count:
            with contextlib.suppress(OSError):  # saving reports it
                self.path.parent.mkdir(exist_ok=True)
            super().save(config, islands, seconds, stop_reason)
            self._saved_count = count
            self._on_save()


def _count_evaluations(islands: Sequence[Island]) -> int:
    return sum(island.count_completed() for island in islands)
