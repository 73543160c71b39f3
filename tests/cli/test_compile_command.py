import pytest

import dmeta
from dmeta.cli.compile import fill_cache
from dmeta.jit import cache, dispatcher


def test_a_run_compiles_nothing_after_compile_kernels(monkeypatch):
    calls = []
    problem = dmeta.Problem(lambda x: calls.append(x) or float(x.sum()), dmeta.Binary(9))
    dmeta.compile_kernels(problem, dmeta.Genetic())
    assert not calls
    monkeypatch.delattr(dispatcher.EntryPoint, "compile_result")
    assert dmeta.minimize(problem, dmeta.Genetic(), islands=3, max_evaluations=3000, seed=1).f[0].item() == 0


def test_an_unknown_target_is_refused_with_its_near_match():
    with pytest.raises(dmeta.InputError, match="Did you mean 'logic'"):
        fill_cache(["logik"])


def test_a_cache_directory_that_cannot_be_created_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(cache, "CACHE_DIRECTORY", tmp_path / "file" / "cache")
    with pytest.raises(dmeta.InputError, match="NUMBA_CACHE_DIR"):
        fill_cache(["logic"])
