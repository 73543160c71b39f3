"""The cache never returns stale code, and a cache that cannot be used costs only time."""

import errno
import fcntl
import importlib
import logging
import os
import subprocess
import sys

import numba
import numpy as np
import pytest

from dmeta.jit import cache, compile_concurrently, compile_once, dispatcher, kernel

HEADER = "import numba\nfrom numba.extending import *\nfrom dmeta.jit import kernel\n"
FUNCTION = "def get_factor():\n    return {}\n"
# The edited file, its source template, the import statement and the expression in the kernel.
EDITS = {
    "constant": ("sample/constants.py", "FACTOR = {}", "from sample.constants import FACTOR", "FACTOR"),
    "package": (
        "sample/__init__.py",
        "@kernel\n" + FUNCTION,
        "from sample import get_factor",
        "get_factor()",
    ),
    "attribute": ("sample/constants.py", "FACTOR = {}", "import sample.constants", "sample.constants.FACTOR"),
    "sibling": ("sibling.py", "@numba.njit\n" + FUNCTION, "import sibling", "sibling.get_factor()"),
    "jitable": ("sibling.py", "@register_jitable\n" + FUNCTION, "import sibling", "sibling.get_factor()"),
    "array": (
        "sibling.py",
        "import numpy\nTABLE = numpy.full(3, {})",
        "from sibling import TABLE",
        "TABLE[1]",
    ),
    "overload": (
        "sibling.py",
        "def get_factor(): ...\n@overload(get_factor)\ndef implement():\n    return lambda: {}\n",
        "from sibling import get_factor",
        "get_factor()",
    ),
    "intrinsic": (
        "sibling.py",
        "@intrinsic\ndef get_factor(typing_context):\n"
        "    return numba.int64(), lambda context, *_: context.get_constant(numba.int64, {})\n",
        "from sibling import get_factor",
        "get_factor()",
    ),
}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_DIRECTORY", tmp_path / "cache")
    monkeypatch.setattr(dispatcher, "_loaded_results", {})
    return tmp_path / "cache"


@pytest.fixture
def import_sources(tmp_path, monkeypatch):
    """Return a function that writes source files and imports `sample.kernels` as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "sample").mkdir()

    def unload_modules():
        for name in [name for name in sys.modules if name.partition(".")[0] in ("sample", "sibling")]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def write_and_import(sources):
        for path, source in ({"sample/__init__.py": ""} | sources).items():
            (tmp_path / path).write_text(HEADER + source)
        unload_modules()
        return importlib.import_module("sample.kernels")

    yield write_and_import
    unload_modules()


def make_kernel(offset):
    return kernel(lambda x: x + offset)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_a_dependency_recompiles(edit, import_sources):
    path, template, statement, expression = EDITS[edit]
    source = f"{statement}\n@kernel\ndef scale_value(x):\n    return {expression} * x\n"
    for factor in (2, 30):
        module = import_sources({path: template.format(factor), "sample/kernels.py": source})
        assert module.scale_value(1) == factor


def test_reordered_fields_of_an_argument_recompile(import_sources):
    for first, second in ("ab", "ba"):
        source = f"import typing\nclass Pair(typing.NamedTuple):\n    {first}: int\n    {second}: int\n"
        module = import_sources({"sample/kernels.py": source + "get_a = kernel(lambda pair: pair.a)"})
        assert module.get_a(module.Pair(a=1, b=2)) == 1


def test_closures_with_different_values_do_not_share_code():
    assert [make_kernel(offset)(1) for offset in (1, 2, 1.5)] == [2, 3, 2.5]


def test_another_process_loads_what_parallel_processes_compiled(tmp_path, cache_directory):
    (tmp_path / "script.py").write_text(
        "import numba\nfrom dmeta import jit, rng\n"
        "signatures = [(rng.to_unit, (numba.uint64,)), (rng.uniform, (numba.uint64[::1],))]\n"
        "jit.compile_once(lambda: jit.compile_concurrently(signatures))\n"
        "print(jit.compile_once(lambda: rng.uniform(rng.stream(1))))"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
    first, second = (
        subprocess.run(
            [sys.executable, tmp_path / "script.py"], env=environment, capture_output=True, text=True
        )
        for _ in range(2)
    )
    assert "2/2 dmeta.rng." in first.stderr
    assert second.stderr == ""
    assert 0 < float(first.stdout) == float(second.stdout) < 1


def test_a_damaged_file_is_compiled_again(cache_directory, caplog):
    make_kernel(5)(1)
    (path,) = (path for path in cache_directory.iterdir() if path.suffix != ".lock")
    content = path.read_bytes()
    for damaged in (content[:100], bytes(len(content)), content[:-300] + bytes(200) + content[-100:]):
        path.write_bytes(damaged)
        dispatcher._loaded_results.clear()
        caplog.clear()
        with caplog.at_level(logging.WARNING, "dmeta"):
            assert compile_once(lambda: make_kernel(5)(1)) == 6
        assert "test_kernel_cache.lambda" in caplog.text


def test_kernels_run_without_a_writable_directory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(cache, "CACHE_DIRECTORY", tmp_path / "file" / "cache")
    kernels = [make_kernel(7), make_kernel(8)]
    compile_concurrently((function, (numba.int64,)) for function in kernels)
    assert [function(1) for function in kernels] == [8, 9]


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS, 524])
def test_kernels_are_cached_without_flock(error_number, cache_directory, monkeypatch):
    def refuse_lock(*arguments):
        raise OSError(error_number, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse_lock)
    assert make_kernel(error_number)(np.int64(1)) == error_number + 1
    assert [path for path in cache_directory.iterdir() if path.suffix != ".lock"]
