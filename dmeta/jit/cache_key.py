"""Compute a kernel's cache key from everything that numba compiles into it.

numba's own key covers only the kernel's file, although it also compiles in callees and the values of globals.
"""

import enum
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.typing.templates import builtin_registry
from numba.extending import is_jitted

#: Packages that enter the key by version, not by content.
VERSIONED_PACKAGES = frozenset({"llvmlite", "numba", "numpy", *sys.stdlib_module_names})
NUMBA_SETTINGS = ("OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT", "USING_SVML")


def compute_cache_key(kernel: Any, signature: Any) -> tuple[str, int]:
    """Digest `kernel`, its callees and globals, the types in `signature`, the compiler and the processor.

    Also return the length of what was digested, as an estimate of the compile time.
    """
    toolchain = (
        sys.version,
        *(package.__version__ for package in (numba, llvmlite, np)),
        *(str(getattr(numba.config, name)) for name in NUMBA_SETTINGS),
        kernel.targetctx.codegen().magic_tuple(),
        *(_digest_file(str(Path(__file__).with_name(name))) for name in ("dispatcher.py", "linking.py")),
    )
    description = "\n".join(_describe_value((toolchain, kernel, signature), {}))
    return hashlib.sha256(description.encode()).hexdigest()[:24], len(description)


def _describe_value(value: Any, visited: dict[int, tuple[int, Any]]) -> Iterator[str]:
    """Yield strings that identify `value` in any process. `visited` numbers the objects already described."""
    if value is None or isinstance(
        value, int | float | complex | str | bytes | np.generic | np.dtype | enum.Enum
    ):
        yield repr((value, getattr(value, "value", None)))
        return
    if isinstance(value, tuple | list | set | frozenset | dict):
        yield f"{type(value).__name__} {getattr(value, '_fields', '')} {len(value)}"
        items = value.items() if isinstance(value, dict) else value
        for item in sorted(items, key=repr) if isinstance(value, set | frozenset) else items:
            yield from _describe_value(item, visited)
        return
    if isinstance(value, numba.types.Type):
        yield f"{value} {getattr(value, 'fields', '')}"
        members = (getattr(value, name, None) for name in ("instance_class", "types"))
        yield from _describe_value((type(value), *members), visited)
        return
    if id(value) in visited:
        yield f"object {visited[id(value)][0]}"
        return
    visited[id(value)] = len(visited), value
    if isinstance(value, np.ndarray):
        yield f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    elif is_jitted(value):
        yield from _describe_value((value.py_func, value.targetoptions, value.locals), visited)
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif hasattr(value, "_defn"):  # an intrinsic, whose module may also register operators for its types
        yield _digest_module(value._defn.__module__)
        yield from _describe_value(value._defn, visited)
    elif isinstance(value, FunctionType) and not _is_versioned(value.__module__):
        yield from _describe_function(value, visited)
    else:
        kind = value if hasattr(value, "__qualname__") else type(value)
        name = getattr(value, "__name__", kind.__qualname__)
        yield f"{kind.__module__} {name} {getattr(kind, '_fields', '')}"
        if not _is_versioned(kind.__module__) and not hasattr(kind, "_fields"):
            yield _digest_module(kind.__module__)
            yield from _describe_value(None if kind is value else getattr(value, "__dict__", None), visited)


def _describe_function(function: FunctionType, visited: dict[int, tuple[int, Any]]) -> Iterator[str]:
    yield f"{function.__module__} {function.__qualname__}"
    names: list[str] = []
    for code in _list_code_objects(function.__code__):
        constants = [c for c in code.co_consts if not isinstance(c, CodeType) and c is not function.__doc__]
        yield from _describe_value(
            (code.co_code, code.co_exceptiontable, code.co_varnames, constants), visited
        )
        yield " ".join(code.co_names)
        names += code.co_names
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    values = [*captured, *(function.__globals__[name] for name in names if name in function.__globals__)]
    modules = set()
    for value in values:  # grows by the attributes that the code may read from modules
        if isinstance(value, ModuleType) and value not in modules and not _is_versioned(value.__name__):
            modules.add(value)
            values += [getattr(value, name) for name in names if _has_attribute(value, name)]
    overloads = [
        template._overload_func
        for registered, function_type in builtin_registry.globals
        if registered is function
        for template in getattr(function_type, "templates", ())
        if hasattr(template, "_overload_func")
    ]
    yield from _describe_value((values, overloads, function.__defaults__), visited)


def _has_attribute(module: ModuleType, name: str) -> bool:
    """Say whether `module` defines `name`, or declares it for lazy loading."""
    return name in vars(module) or name in getattr(module, "__all__", ())


def _list_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_code_objects(constant)


def _is_versioned(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in VERSIONED_PACKAGES


def _digest_module(module_name: str) -> str:
    path = getattr(sys.modules.get(module_name), "__file__", None)
    return "" if path is None or _is_versioned(module_name) else _digest_file(path)


def _digest_file(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
