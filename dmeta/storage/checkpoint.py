"""The checkpoint format: a NumPy `.npz` of each island's arrays, with a JSON header. Nothing is pickled."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np

from dmeta.errors import InputError
from dmeta.files import replacing
from dmeta.schema import NamedArrays, to_json_value

FORMAT_VERSION = 2

# A dict lists required keys, a list gives the type of its items, and a tuple gives alternatives.
_NUMBER = (int, float)
_USAGE_NAMES = ("workers", "utilisation", "pending", "failures")  # None in a file of an earlier release
_HEADER_TYPES = {
    "problem": str,
    "fingerprint": str,
    "signature": (
        NoneType,
        {"start": (NoneType, list), "probe": (NoneType, {"x": [_NUMBER], "outputs": [_NUMBER]})},
    ),
    "settings": {"algorithms": [{"name": str}]},
    "seed": int,
    "seconds": _NUMBER,
    "schema_versions": [{"island": int, "state": int, "local_search": int}],
    "status": {
        "stop_reason": (NoneType, str),
        "saved_at": _NUMBER,
        "f": (NoneType, [_NUMBER]),
        **dict.fromkeys(["max_evaluations", "max_seconds", "violation", *_USAGE_NAMES], (NoneType, _NUMBER)),
        **{name: [int] for name in ("evaluations", "iterations", "recoveries")},
    },
}


def write_checkpoint(path: Path, header: dict[str, Any], snapshots: Sequence[NamedArrays]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **header}, default=to_json_value)
    arrays: dict[str, Any] = {"header": np.frombuffer(text.encode(), np.uint8)}
    for index, snapshot in enumerate(snapshots):
        arrays |= {f"{index}/{name}": array for name, array in snapshot.items()}
    with replacing(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)


def read_header(path: Path) -> dict[str, Any]:
    """Return the header in the current format. Raise InputError if the file is unreadable or damaged."""
    with _open_archive(path) as (header, _):
        return header


def read_checkpoint(path: Path) -> tuple[dict[str, Any], list[NamedArrays]]:
    """Return the header and each island's snapshot, which is not yet migrated."""
    with _open_archive(path) as (header, archive):
        # NumPy stops reading before the checksum if a damaged shape is too small.
        if archive.zip.testzip() is not None:
            raise ValueError("checksum mismatch")
        snapshots: list[NamedArrays] = [{} for _ in header["schema_versions"]]
        for key in archive.files:
            if key != "header":
                index, name = key.split("/")
                snapshots[int(index)][name] = archive[key]
        return header, snapshots


@contextlib.contextmanager
def _open_archive(path: Path) -> Iterator[tuple[dict[str, Any], Any]]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        with file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            header = json.loads(archive["header"].tobytes())
            if header["format_version"] > FORMAT_VERSION:
                raise InputError(f"{path} was written by a later version of dmeta; upgrade to read it.")
            island_count = len(header["settings"]["algorithms"])
            if header["format_version"] == 1:
                versions = {"island": 1, "state": 1, "local_search": 1}
                header |= {"signature": None, "schema_versions": [versions] * island_count}
            header["status"] = dict.fromkeys(_USAGE_NAMES) | header["status"]
            is_valid = _matches_type(header, _HEADER_TYPES) and 0 <= header["seed"] < 2**64
            if not is_valid or len(header["schema_versions"]) != island_count:
                raise ValueError("invalid header")
            yield header, archive
    except InputError:
        raise
    except Exception:  # zipfile, zlib, NumPy and json raise a dozen exception types for damaged input
        raise InputError(f"{path} is not a dmeta checkpoint, or is damaged. It was left untouched.") from None


def _matches_type(value: Any, expected: Any) -> bool:
    match expected:
        case dict():
            return isinstance(value, dict) and all(
                key in value and _matches_type(value[key], item_type) for key, item_type in expected.items()
            )
        case list():
            return isinstance(value, list) and all(_matches_type(item, expected[0]) for item in value)
        case tuple():
            return any(_matches_type(value, alternative) for alternative in expected)
    return isinstance(value, expected)
