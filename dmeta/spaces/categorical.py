"""Spaces with categorical variables. A solution holds the index of each variable's label."""

import math
import numbers
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dmeta.errors import InputError, require_count, suggest
from dmeta.spaces.base import SOLUTION_DIMENSIONS, Space
from dmeta.spaces.binary import Binary
from dmeta.spaces.real import Real

# The attributes of `Real` that `Mixed` has too.
BOX_ATTRIBUTES = (
    *("lower", "upper", "log", "integer", "start", "coding"),
    *("search_lower", "search_upper", "start_lower", "start_upper"),
)

type Labels = tuple[Any, ...]


def format_label(label: Any) -> str:
    """Return the text that stands for `label` in results and fingerprints."""
    return str(getattr(label, "__name__", label))


def _validate_labels(labels: Any) -> Labels:
    if isinstance(labels, str | bytes | Set) or not isinstance(labels, Iterable):
        raise InputError(f"The labels of a variable must be a list, such as ['a', 'b'], not {labels!r}.")
    labels = tuple(label.item() if isinstance(label, np.generic) else label for label in labels)
    if not labels:
        raise InputError("A categorical variable needs at least one label.")
    for text, count in Counter(map(format_label, labels)).items():
        if count > 1:
            raise InputError(f"The label {text!r} occurs {count} times in one variable.")
        if re.search(r" at 0x[0-9a-fA-F]+>", text):
            raise InputError(f"The label {text} has no text that a result could store; use a string.")
    return labels


class LabelledSpace(Space):
    """A space in which some or all variables are categorical."""

    def __init__(self, categories: Sequence[Labels | None], names: Sequence[str] | None) -> None:
        super().__init__(len(categories), names)
        for name, count in Counter(self.names).items():
            if count > 1:
                raise InputError(f"Variable {name!r} is named twice.")
        #: The labels of each categorical variable, by name.
        self.categories = {name: labels for name, labels in zip(self.names, categories) if labels}
        #: The number of labels of each variable, or 0 if it is not categorical.
        self.category_counts = np.array([len(labels or ()) for labels in categories])
        self._label_texts = {name: [*map(format_label, labels)] for name, labels in self.categories.items()}

    def _find_label_index(self, name: str, label: Any) -> int:
        texts, text = self._label_texts[name], format_label(label)
        if text in texts:
            return texts.index(text)
        if isinstance(label, numbers.Real):  # a table may have converted 32 to 32.0
            for index, known in enumerate(self.categories[name]):
                if isinstance(known, numbers.Real) and known == label:
                    return index
        hint = suggest(text, texts) or f" It has {', '.join(texts)}."
        raise InputError(f"Variable {name!r} has no label {text!r}.{hint}")

    def _convert_labels(self, name: str, values: Any) -> Any:
        """Replace one label, or a column of labels, by indices."""
        if name not in self.categories:
            return values
        is_column = isinstance(values, Iterable) and not isinstance(values, str | bytes)
        if not is_column or format_label(values) in self._label_texts[name]:
            return self._find_label_index(name, values)
        return [self._find_label_index(name, label) for label in values]

    def validate_rows(self, x: Any) -> np.ndarray:
        """As for any space. A dict, a table and rows that are not all numbers hold labels, not indices."""
        if hasattr(x, "keys"):
            if sorted(map(str, x.keys())) != sorted(self.names):
                raise InputError(f"Solutions must have the variables {self.names}, not {tuple(x.keys())}.")
            x = {name: self._convert_labels(name, x[name]) for name in self.names}
        elif getattr(x, "dtype", np.dtype(object)).kind in "OU":
            table = np.atleast_2d(np.array(x, object))
            has_labels = not all(isinstance(value, numbers.Real) for value in table.flat)
            if has_labels and table.shape[1:] == (self.size,):
                x = {name: self._convert_labels(name, list(v)) for name, v in zip(self.names, table.T)}
        rows, counts = super().validate_rows(x), self.category_counts
        is_index = (rows >= 0) & (rows < counts) & (rows == np.floor(rows))
        for row, j in np.argwhere((counts > 0) & ~is_index)[:1]:
            raise InputError(
                f"Solution {row} has {self.names[j]} = {rows[row, j]:g}, which is not a label index from 0 "
                f"to {counts[j] - 1}. To give labels, use a dict of the variables."
            )
        return rows.astype(self.dtype)

    def _attach_label_columns(self, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name, labels in self.categories.items():
            is_plain = {*map(type, labels)} in ({str}, {int}, {float}, {bool})
            table = np.array(labels) if is_plain else np.fromiter(labels, object)
            columns[name] = table[columns[name]]
        return columns

    def _attach_labels(self, values: dict[str, Any]) -> dict[str, Any]:
        return values | {name: labels[values[name]] for name, labels in self.categories.items()}

    def build_result_variables(self, x: np.ndarray) -> dict[str, Any]:
        labels = np.full(x.shape, "", object)
        for j in np.flatnonzero(self.category_counts):
            labels[:, j] = np.array(self._label_texts[self.names[j]], object)[x[:, j].astype(int)]
        return super().build_result_variables(x) | {"label": (SOLUTION_DIMENSIONS, labels.astype(str))}

    def read_result(self, result: Any) -> np.ndarray:
        if "label" not in result:
            raise InputError("The initial result has no labels, but this problem has categorical variables.")
        result = self._align_result(result)
        rows, labels = np.atleast_2d(result["x"].values).copy(), np.atleast_2d(result["label"].values)
        for j in np.flatnonzero(self.category_counts):
            rows[:, j] = [self._find_label_index(self.names[j], label) for label in labels[:, j]]
        return rows

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"categories": self._label_texts}


class Categorical(LabelledSpace):
    """Variables that each take one of several labels, which have no order.

    `labels` is one list for `n` variables, or a dict with a list for each variable's name. A label is any
    object whose name or text is unique in its list. A solution holds the index of each label, as int64, and
    the result's `label` holds its text.

    >>> Categorical({"solver": ["cg", "gmres"], "ordering": ["amd", "metis", None]}).to_named_values([1, 2])
    {'solver': 'gmres', 'ordering': None}
    """

    dtype = np.int64
    value_dtype = np.int64

    def __init__(
        self,
        labels: Iterable[Any] | Mapping[str, Iterable[Any]],
        n: int | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        if isinstance(labels, Mapping):
            if not labels or n is not None or names is not None:
                raise InputError(
                    "A dict of labels must name at least one variable, and excludes n and names."
                )
            super().__init__([*map(_validate_labels, labels.values())], list(labels))
            return
        if n is None:
            n = 1 if names is None else len(names)
        super().__init__([_validate_labels(labels)] * require_count("The number of variables", n), names)

    def contains(self, x: np.ndarray) -> bool:
        return bool(((x >= 0) & (x < self.category_counts)).all())

    def sample_solution(self, generator: np.random.Generator) -> np.ndarray:
        return generator.integers(self.category_counts)

    def count_points(self) -> int:
        return math.prod(self.category_counts.tolist())

    def to_named_columns(self, x: ArrayLike) -> dict[str, np.ndarray]:
        return self._attach_label_columns(super().to_named_columns(x))

    def to_named_values(self, x: ArrayLike) -> dict[str, Any]:
        return self._attach_labels(super().to_named_values(x))

    def get_constructor(self) -> tuple[str, dict[str, Any]]:
        return "Categorical", {"labels": self.categories}


def _list_variables(name: str, part: Any) -> list[tuple[str, Labels | None, tuple[Any, ...]]]:
    """Return each variable's name, labels and (lower, upper, start low, start high, log, integer)."""
    match part:
        case ("Real" | "Categorical" as class_name, dict(arguments)):  # from `Mixed.get_constructor`
            part = (Real if class_name == "Real" else Categorical)(**arguments)
    if not isinstance(part, Real | Categorical | Binary):
        raise InputError(
            f"Variable {name!r} must be dmeta.Real(lower, upper), dmeta.Integer(lower, upper), "
            f"dmeta.Categorical(labels) or dmeta.Binary(n), not {part!r}."
        )
    names = [name] if part.size == 1 else [f"{name}_{index}" for index in range(part.size)]
    if isinstance(part, Real):
        bounds = zip(part.lower, part.upper, *part.start, part.log, part.integer)
        return [(name, None, row) for name, row in zip(names, bounds)]
    categories = [(0, 1)] * part.size if isinstance(part, Binary) else part.categories.values()
    return [
        (name, labels, (0, len(labels) - 1, 0, len(labels) - 1, False, True))
        for name, labels in zip(names, categories)
    ]


class Mixed(LabelledSpace):
    """Variables of several kinds: a dict that maps names to `Real`, `Integer`, `Categorical` or `Binary`.

    An entry of several variables names them `name_0`, `name_1` and so on. A solution is a float64 vector with
    the index of each label. If no variable is categorical the space is a `Real`, and if all are, a
    `Categorical`, so that their algorithms apply.

    >>> import dmeta
    >>> space = Mixed({"rate": dmeta.Real(1e-4, 1, log=True), "solver": dmeta.Categorical(["cg", "gmres"])})
    >>> space.to_named_values([0.5, 1])
    {'rate': 0.5, 'solver': 'gmres'}
    """

    dtype = np.float64
    value_dtype = np.float64
    #: The same variables, with each categorical one as an integer index.
    index_space: Real

    def __new__(cls, variables: Mapping[str, Space] | None = None) -> Any:
        if variables is None:  # unpickling
            return super().__new__(cls)
        if not isinstance(variables, Mapping) or not variables:
            raise InputError(f"variables must be a dict of names and spaces, not {variables!r}.")
        entries = [entry for name, part in variables.items() for entry in _list_variables(str(name), part)]
        names, categories, bounds = zip(*entries)
        lower, upper, low, high, log, integer = zip(*bounds)
        index_space = Real(lower, upper, names, start=(low, high), log=log, integer=integer)
        if not any(categories):
            return index_space
        if all(categories):
            return Categorical(dict(zip(names, categories)))
        space = super().__new__(cls)
        LabelledSpace.__init__(space, categories, names)
        space.index_space = index_space
        for name in BOX_ATTRIBUTES:
            setattr(space, name, getattr(index_space, name))
        return space

    def __init__(self, variables: Mapping[str, Space]) -> None:
        pass  # `__new__` has selected the class and set the attributes

    def validate_rows(self, x: Any) -> np.ndarray:
        return self.index_space.validate_rows(super().validate_rows(x))

    def contains(self, x: np.ndarray) -> bool:
        return self.index_space.contains(x)

    def sample_solution(self, generator: np.random.Generator) -> np.ndarray:
        return self.index_space.sample_solution(generator)

    def encode(self, x: ArrayLike) -> np.ndarray:
        return self.index_space.encode(self.validate_rows(x))

    def count_points(self) -> float:
        return self.index_space.point_count

    def to_named_columns(self, x: ArrayLike) -> dict[str, np.ndarray]:
        return self._attach_label_columns(self.index_space.to_named_columns(x))

    def to_named_values(self, x: ArrayLike) -> dict[str, Any]:
        return self._attach_labels(self.index_space.to_named_values(x))

    def describe(self) -> dict[str, Any]:
        return self.index_space.describe() | super().describe()

    def get_constructor(self) -> tuple[str, dict[str, Any]]:
        box, variables = self.index_space, {}
        for j, name in enumerate(self.names):
            options = {key: getattr(box, key)[j] for key in ("lower", "upper", "log", "integer")}
            variables[name] = ("Real", options | {"start": [bound[j] for bound in box.start]})
            if name in self.categories:
                variables[name] = ("Categorical", {"labels": self.categories[name]})
        return "Mixed", {"variables": variables}
