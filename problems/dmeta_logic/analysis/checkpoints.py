"""The checkpoint files of the searches that follow the search for the best model."""

import glob
import hashlib
import json
from pathlib import Path
from typing import Any, Literal

DIGEST_LENGTH = 12


def derive_checkpoint_path(first: Path | None, stage: Literal["late", "family"], key: Any) -> Path | None:
    """Return a path beside the checkpoint `first`, named after the JSON value `key`.

    `key` holds the stage's inputs. If a larger budget changes the best model, the stage thus starts again.
    """
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:DIGEST_LENGTH]
    return first and first.expanduser().with_name(f"{first.name}.{stage}-{digest}.npz")


def delete_stale_checkpoints(first: Path | None) -> None:
    """If the checkpoint `first` does not exist, delete those that were derived from an earlier one."""
    if first is None or (first := first.expanduser()).exists():
        return
    for stage in ("late", "family"):
        for path in first.parent.glob(f"{glob.escape(first.name)}.{stage}-{'[0-9a-f]' * DIGEST_LENGTH}.npz"):
            path.unlink(missing_ok=True)
