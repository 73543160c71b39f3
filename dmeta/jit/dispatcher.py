"""The numba dispatcher of kernels."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numba
from numba.core import sigutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import NumbaError
from numba.core.registry import CPUDispatcher

from dmeta.jit import cache, status
from dmeta.jit.cache_key import compute_cache_key
from dmeta.jit.linking import configure_compiler

#: The CompileResults in this process, by cache name. Machine code must be loaded only once.
_loaded_results: dict[str, Any] = {}


class _Callee(CPUDispatcher):
    """A kernel as other compiled functions call it: no wrappers, no machine code and no cache."""

    def __init__(self, kernel: Kernel) -> None:
        wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        super().__init__(kernel.py_func, kernel.locals, kernel.targetoptions | wrappers)
        self.get_compile_result = kernel.get_compile_result  # for a call by address

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """Compile once for all integer and Boolean constants, unless typing requires their values."""
        literals = numba.types.IntegerLiteral | numba.types.BooleanLiteral
        general = tuple(a.literal_type if isinstance(a, literals) else a for a in arguments)
        if general != tuple(arguments):
            with contextlib.suppress(NumbaError):
                return super().get_call_template(general, keywords)
        return super().get_call_template(arguments, keywords)

    @global_compiler_lock
    def compile(self, signature: Any) -> Any:
        with configure_compiler(self.targetoptions):
            return super().compile(signature)


class Kernel(CPUDispatcher):
    """A dispatcher that caches by content, and generates machine code only for entry points."""

    variant = ""

    @functools.cached_property
    def _callee(self) -> _Callee:
        return _Callee(self)

    @property
    def _numba_type_(self) -> Any:
        return self._callee._numba_type_

    @global_compiler_lock
    def compile(self, signature: Any) -> Any:
        arguments, _ = sigutils.normalize_signature(signature)
        if arguments not in self.overloads:
            self.add_overload(EntryPoint(self, arguments).load_or_compile())
        return self.overloads[arguments].entry_point


class EntryPoint:
    """A kernel with the argument types for which Python calls it or passes its address."""

    def __init__(self, kernel: Kernel, arguments: tuple[Any, ...]) -> None:
        kernel.targetctx.refresh()
        self.kernel, self.arguments = kernel, arguments
        self.key, self.size_estimate = compute_cache_key(kernel, arguments)
        self.label = f"{kernel.py_func.__module__}.{kernel.__name__.strip('<>')}"
        self.cache_name = f"{self.label}{kernel.variant}-{self.key}"

    @property
    def is_available(self) -> bool:
        return self.cache_name in _loaded_results or cache.is_cached(self.cache_name)

    def load_or_compile(self) -> Any:
        """Return the CompileResult. If another process is compiling it, wait for that."""
        if not self._load_result():
            with cache.lock_kernel(self.cache_name):
                if not self._load_result():
                    status.report_compilation(self.label)
                    self.compile_result()
        return _loaded_results[self.cache_name]

    def _load_result(self) -> bool:
        if _loaded_results.get(self.cache_name) is None:
            if (result := cache.load_kernel(self.cache_name, self.kernel.targetctx)) is None:
                return False
            _loaded_results[self.cache_name] = result
        return True

    def compile_result(self) -> None:
        """Compile the entry point and store it in the cache."""
        source = self.kernel.py_func
        function = FunctionType(
            source.__code__, source.__globals__, None, source.__defaults__, source.__closure__
        )
        # The key makes the symbols differ from those of all other kernels in the cache.
        function.__qualname__ = f"{self.key}.{source.__qualname__}"
        dispatcher = CPUDispatcher(function, self.kernel.locals, self.kernel.targetoptions)
        with global_compiler_lock, configure_compiler(self.kernel.targetoptions), _pause_garbage_collection():
            dispatcher.compile(self.arguments)
        result = _loaded_results[self.cache_name] = dispatcher.overloads[self.arguments]
        cache.save_kernel(self.cache_name, result)


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the collector, which would scan the compiler's millions of live objects many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
