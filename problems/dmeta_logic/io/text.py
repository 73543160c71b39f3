"""Read input files as text, with a size limit, and abbreviate lists in messages about them."""

from collections.abc import Sequence
from pathlib import Path

import dmeta
from dmeta_logic.model import limits


def require_file(path: Path, max_bytes: int = limits.MAX_FILE_BYTES) -> None:
    """Raise InputError unless `path` is a file of at most `max_bytes` bytes."""
    if path.is_dir():
        raise dmeta.InputError(f"{path} is a directory, not a file.")
    if not path.exists():
        siblings = [str(sibling) for sibling in path.parent.glob(f"*{path.suffix}")]
        raise dmeta.InputError(f"{path} does not exist.{dmeta.suggest(str(path), siblings)}")
    limits.require_at_most(str(path), path.stat().st_size, max_bytes, "bytes")


def read_text(path: Path) -> str:
    """Return the content of a UTF-8 file, without a byte-order mark."""
    require_file(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise dmeta.InputError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None
    except OSError as error:
        raise dmeta.InputError(f"Cannot read {path}: {error.strerror}.") from None


def format_list(items: Sequence[object], max_count: int = 8) -> str:
    """Join the first `max_count` items with commas, and count the rest."""
    remainder = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(map(str, items[:max_count])) + remainder
