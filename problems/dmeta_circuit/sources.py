"""Resolve a circuit source: a path, the bundled example, or the name of a public file."""

import os
from pathlib import Path

import dmeta

EXAMPLE_PATH = Path(__file__).parent / "data" / "synthetic_46"

_FLYOPT = (
    "https://raw.githubusercontent.com/amirmasoudabdol/flyOpt/2050fd9d2847a9f773eed0abe5f2c2736cb65ae4/output"
)
_NEOPARSA = (
    "https://raw.githubusercontent.com/zhlou/neoParSA/84424ec310e9fe353928982b298cb1c6ba84072c/tests/fly"
)
PUBLIC_FILES = {
    "dm_hkgn58_sss": (_FLYOPT, "e5ba07518f875af06c7039b948736450ef619877f0b4ba8c01028af9da4d4bc9"),
    "dm_hkgn53_sss": (_FLYOPT, "57cb897135e72a213543b7287d5edfd959c28599ec867b1e0f06f7b4b21726aa"),
    "g9_orig": (_NEOPARSA, "979245548ac0d43c8406b942e41ae49de51c6f7c104f686a7ff9b1ef6dd95f7b"),
}


def resolve_path(source: str | os.PathLike[str]) -> Path:
    """Return the path of `source`. An existing file takes precedence over a known name."""
    path, name = Path(source).expanduser(), os.fspath(source)
    if path.exists() and not path.is_dir():
        return path
    if name == "example":
        return EXAMPLE_PATH
    if name in PUBLIC_FILES:
        from dmeta.datasets import fetch

        base_url, sha256 = PUBLIC_FILES[name]
        return fetch(f"circuit/data/{name}", f"{base_url}/{name}", sha256)
    known_names = ["example", *PUBLIC_FILES]
    sibling_paths = [str(other) for other in path.parent.glob("*") if other.is_file()]
    hint = (
        dmeta.suggest(name, known_names + sibling_paths) or f" The known names are {', '.join(known_names)}."
    )
    raise dmeta.InputError(f"There is no circuit file {name!r}.{hint}")
