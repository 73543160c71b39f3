"""Public data files, by pinned URL and checksum."""

import os
from pathlib import Path, PurePosixPath

from dmeta.errors import InputError


def fetch(relative_path: str, url: str, sha256: str) -> Path:
    """Return the path of the local copy of a public file.

    It is `relative_path` under the directory that ``DMETA_DATA`` names. Without that variable the file is
    downloaded once into the user's cache and checked against `sha256`.
    """
    if data_directory := os.environ.get("DMETA_DATA"):
        path = Path(data_directory).expanduser() / relative_path
        if not path.is_file():
            raise InputError(
                f"DMETA_DATA is set, but {path} does not exist. Save {url} there, or unset DMETA_DATA "
                "to have it downloaded."
            )
        return path

    import pooch

    relative = PurePosixPath(relative_path)
    try:
        return Path(pooch.retrieve(url, sha256, relative.name, pooch.os_cache("dmeta") / relative.parent))
    except OSError as error:
        cause = type(error).__name__
    except ValueError:
        cause = "its checksum is not the pinned one"
    raise InputError(
        f"Could not download {url} ({cause}). Save it as DIR/{relative_path} and set DMETA_DATA=DIR."
    )
