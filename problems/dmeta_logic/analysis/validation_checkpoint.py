"""The JSON file in which a cross-validation keeps its finished folds."""

import ast
import json
import secrets
from pathlib import Path
from typing import Any

import numpy as np

import dmeta
from dmeta.files import replacing
from dmeta.schema import migrate_settings
from dmeta_logic.training.problem import LogicProblem

#: Version 1 has no `format_version`, and holds the `repr` of the whole `algorithm` option.
FORMAT_VERSION = 2
#: The algorithm that version 1 records as None.
VERSION_1_DEFAULT = {
    "name": "'AntColony'",
    "ants": "24",
    "restart": "50",
    "evaporation": "0.5",
    "adaptive": "True",
    "local_search": "True",
}
IGNORED_OPTIONS = ("threads", "progress")


class ValidationCheckpoint:
    """Resume the file `path` if it exists, and else create it. With no `path`, nothing is stored.

    `options` holds `folds`, `runs` and the arguments of `dmeta.minimize`. InputError is raised if the file
    was written with another problem, `seed` or `options`.
    """

    def __init__(
        self, path: Path | None, problem: LogicProblem, options: dict[str, Any], seed: int | None
    ) -> None:
        self.path = path
        algorithm = options.get("algorithm")
        entries = list(algorithm) if isinstance(algorithm, list | tuple) else [algorithm]
        stored = [*read_stored_algorithms(path, problem), *[None] * len(entries)]
        #: Those of the islands. An unnamed one is the stored algorithm, or else the default.
        self.algorithms = [
            (stored_entry or problem.default_algorithm()) if entry is None else entry
            for entry, stored_entry in zip(entries, stored)
        ]
        self._task: dict[str, Any] = {
            name: repr(value) for name, value in options.items() if name not in IGNORED_OPTIONS
        }
        self._task |= {"problem": problem.identity, "folds": options["folds"], "runs": options["runs"]}
        self._task |= {"algorithm": [_describe_algorithm(each) for each in self.algorithms]}
        self.seed = secrets.randbits(63) if seed is None else seed
        #: The bits of each fold's model over all runs, or None until it is trained.
        self.models: list[Any] = [None] * options["folds"] * options["runs"]
        if path is None or not path.exists():
            self.save()
            return
        task, self.seed, self.models = _read_checkpoint(path)
        changed = self._find_changes(task) + ["seed"] * (seed not in (None, self.seed))
        gate_count = len(problem.network.gates)
        if not changed and any(bits is not None and np.shape(bits) != (gate_count,) for bits in self.models):
            raise dmeta.InputError(f"{path} is not the checkpoint of a cross-validation.")
        if changed:
            hint = f" {problem.experiment.resume_hint}" if "problem" in changed else ""
            raise dmeta.InputError(
                f"{path} was made with other data, folds, runs, seed or search options "
                f"(changed: {', '.join(changed)}).{hint}".rstrip()
            )

    def _find_changes(self, stored: dict[str, Any]) -> list[str]:
        """Return the names of the entries of the task that differ from `stored`."""
        for settings, algorithm in zip(stored["algorithm"], self.algorithms):
            added = migrate_settings({}, getattr(algorithm, "migrations", ()))
            settings |= {name: repr(value) for name, value in added.items() if name not in settings}
        names = sorted(stored.keys() | self._task.keys())
        return [name for name in names if stored.get(name, "None") != self._task.get(name, "None")]

    def save(self) -> None:
        if self.path is None:
            return
        stored = {
            "format_version": FORMAT_VERSION,
            "task": self._task,
            "seed": self.seed,
            "models": self.models,
        }
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path) as file:
                file.write_text(json.dumps(stored), encoding="utf-8")
        except OSError as error:
            raise dmeta.InputError(f"Cannot write {self.path}: {error.strerror}.") from None


def read_stored_algorithms(path: Path | None, problem: LogicProblem) -> list[dmeta.Algorithm | None]:
    """Return the algorithms in the checkpoint `path`, if it exists; see `dmeta.restore_algorithm`."""
    if path is None or not path.exists():
        return []
    entries = _read_checkpoint(path)[0]["algorithm"]
    try:
        descriptions = [{name: ast.literal_eval(text) for name, text in entry.items()} for entry in entries]
    except ValueError, TypeError, SyntaxError:  # a setting of the user's own algorithm
        return []
    return [dmeta.restore_algorithm(description, problem) for description in descriptions]


def _describe_algorithm(algorithm: Any) -> dict[str, str]:
    """Return the `repr` of the name and of each setting."""
    description = algorithm.describe() if isinstance(algorithm, dmeta.Algorithm) else {"name": algorithm}
    return {name: repr(value) for name, value in description.items()}


def _read_checkpoint(path: Path) -> tuple[dict[str, Any], int, list[Any]]:
    """Return the task, in the current format, the seed and the models."""
    try:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        task, seed, models = stored["task"], stored["seed"], stored["models"]
        version = stored.get("format_version", 1)
        if version <= FORMAT_VERSION:
            algorithms = (
                _parse_algorithms(task.get("algorithm", "None")) if version == 1 else task["algorithm"]
            )
            if len(models) != task["folds"] * task["runs"]:
                raise ValueError("models has the wrong length")
            task["algorithm"] = [
                dict(VERSION_1_DEFAULT if settings == {"name": "None"} else settings)
                for settings in algorithms
            ]
            return task, dmeta.require_count("seed", seed, 0), list(models)
    except OSError, ValueError, KeyError, TypeError, AttributeError, SyntaxError:
        raise dmeta.InputError(f"{path} is not the checkpoint of a cross-validation.") from None
    raise dmeta.InputError(f"{path} has format_version={version}, which requires a later release of dmeta.")


def _parse_algorithms(text: str) -> list[dict[str, str]]:
    """Convert the `repr` of None, an algorithm or a list of them as `_describe_algorithm` would."""
    text = text.replace("<locals>.", "")
    root = ast.parse(text, mode="eval").body  # parsed only, never evaluated
    return [
        {"name": repr(ast.unparse(node.func).rpartition(".")[2])}
        | {str(keyword.arg): str(ast.get_source_segment(text, keyword.value)) for keyword in node.keywords}
        if isinstance(node, ast.Call)
        else {"name": ast.unparse(node)}
        for node in (root.elts if isinstance(root, ast.List | ast.Tuple) else [root])
    ]
