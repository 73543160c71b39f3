"""Standard output of commands, and the rules for replacing files in the `--output` directory."""

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from dmeta.errors import InputError
from dmeta.files import claiming, replacing

RESULT_FILE = "result.nc"
CHECKPOINT_FILE = "checkpoint.npz"
STUDY_FILE = "study.nc"

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
OutputOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write the results to this directory.")
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace earlier results in --output.")]


def command_group(help: str) -> typer.Typer:
    """Create a command group with dmeta's help and error format."""
    return typer.Typer(
        help=help,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


def emit(facts: dict[str, Any], text: str, as_json: bool) -> None:
    """Print a command's result: `facts` as one JSON object if `as_json`, otherwise `text`."""
    print(json.dumps(_to_strict_json(facts)) if as_json else text)


def _to_strict_json(value: Any) -> Any:
    """Convert `value` to standard JSON, which has no NaN or infinity."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_strict_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


def prepare_output(folder: Path, writes: Iterable[str], overwrite: bool) -> None:
    """Create the directory `folder`. Raise InputError if it is not writable.

    Also raise InputError if it contains a file named in `writes`, unless `overwrite` is set.
    """
    existing_names = [name for name in writes if (folder / name).exists()]
    if existing_names and not overwrite:
        raise InputError(
            f"{folder} already holds {existing_names[0]}. Choose another --output, or add --overwrite."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write into {folder}: {error.strerror}.") from None


class OutputFiles:
    """The files `names` that one search command writes to `directory`, and the search's `checkpoint`.

    A hidden manifest records the checkpoint that they derive from and, once the command has finished,
    the files that it wrote. It distinguishes complete results from those of a killed command.
    """

    def __init__(self, directory: Path, names: Sequence[str], checkpoint: Path | None) -> None:
        self.directory, self.names, self.checkpoint = directory, names, checkpoint
        self._manifest_path = directory / f".{names[0]}.manifest"
        self._source = checkpoint and os.path.relpath(checkpoint, directory)

    def lock(self) -> contextlib.AbstractContextManager[None]:
        return claiming(self.directory / self.names[0])

    def check_replaceable(self, overwrite: bool, extends_search: bool) -> None:
        """Raise InputError if the command would replace results that it neither completes nor extends."""
        prepare_output(self.directory, self.names, overwrite or self._is_continued(extends_search))

    def _is_continued(self, extends_search: bool) -> bool:
        try:
            manifest = json.loads(self._manifest_path.read_bytes())
            source, written_names = manifest["checkpoint"], manifest["files"]
        except OSError, ValueError, KeyError, TypeError:
            # Format version 1 has no manifest. The last file is then the evidence of completion.
            is_internal = self._source in (CHECKPOINT_FILE, STUDY_FILE)
            source, written_names = self._source, [self.names[-1]] if is_internal else []
        if source != self._source:
            return False
        if self.checkpoint is None:
            return written_names is None
        is_complete = written_names is not None and self._select_existing(written_names) == written_names
        return self.checkpoint.exists() and (extends_search or not is_complete)

    def _select_existing(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if (self.directory / name).exists()]

    def delete_checkpoint(self) -> None:
        """Delete the checkpoint and any journal. Raise InputError if another run has locked them."""
        from dmeta.storage.study import get_journal_path

        if self.checkpoint is not None:
            with claiming(self.checkpoint):
                self.checkpoint.unlink(missing_ok=True)
                get_journal_path(self.checkpoint).unlink(missing_ok=True)

    def write_manifest(self, is_complete: bool) -> None:
        files = self._select_existing(self.names) if is_complete else None
        with replacing(self._manifest_path) as temporary_path:
            temporary_path.write_text(json.dumps({"checkpoint": self._source, "files": files}))
