"""Call the steps of an algorithm from Python."""

from typing import Any

import numba
from numba.extending import is_jitted

from dmeta.jit import compile_once


class StepCaller:
    """Bypasses numba's dispatcher, which would infer the type of the state at each call."""

    def __init__(self) -> None:
        self._entry_points: dict[Any, Any] = {}

    def compile_step(self, step: Any, *arguments: Any) -> Any:
        """Return the entry point of `step`. All its calls must have the types of the first `arguments`."""
        if not is_jitted(step):
            return step
        if step not in self._entry_points:
            signature = tuple(map(numba.typeof, arguments))
            compile_once(lambda: step.compile(signature))
            self._entry_points[step] = step.get_overload(signature)
        return self._entry_points[step]

    def __call__(self, step: Any, *arguments: Any) -> Any:
        return (self._entry_points.get(step) or self.compile_step(step, *arguments))(*arguments)
