"""A damaged checkpoint raises InputError, or resumes as if it were intact."""

import contextlib
import json

import numpy as np
import pytest
from helpers import assert_same_search
from hypothesis import given, settings
from hypothesis import strategies as st

import dmeta
from dmeta.storage.checkpoint import read_checkpoint, write_checkpoint

PROBLEM = dmeta.Problem(lambda x: (x @ np.arange(-3, 3), x[0] - 1), dmeta.Binary(6), inequalities=1)


def resume_run(path, max_evaluations=80):
    return dmeta.minimize(PROBLEM, seed=1, max_evaluations=max_evaluations, checkpoint=path)


@pytest.fixture(scope="module")
def intact_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("intact") / "run.npz"
    resume_run(path, 40)
    return path.read_bytes()


@pytest.fixture
def path(tmp_path, intact_bytes):
    (tmp_path / "run.npz").write_bytes(intact_bytes)
    return tmp_path / "run.npz"


@settings(max_examples=200)
@given(seed=st.integers(0, 2**32), length=st.sampled_from([1, 1, 8, 512]), is_truncated=st.booleans())
def test_damaged_bytes_never_change_the_result(tmp_path_factory, intact_bytes, seed, length, is_truncated):
    generator, path = np.random.default_rng(seed), tmp_path_factory.getbasetemp() / "damaged.npz"
    start = generator.integers(len(intact_bytes))
    tail = b"" if is_truncated and length > 1 else intact_bytes[start + length :]
    path.write_bytes(content := intact_bytes[:start] + generator.bytes(length) + tail)
    try:
        result = resume_run(path)
    except dmeta.InputError:
        assert path.read_bytes() == content
    else:
        assert_same_search(result, resume_run(None))


@pytest.mark.parametrize("content", [b"", b"notes", bytes(4096)], ids=["empty", "text", "NUL"])
def test_another_kind_of_file_is_rejected(path, content):
    path.write_bytes(content)
    with pytest.raises(dmeta.InputError, match="not a dmeta checkpoint"):
        resume_run(path)
    assert path.read_bytes() == content


def test_an_invalid_header_value_never_raises_another_exception(path):
    def list_variants(value):
        yield from (None, "text", -1, [], {})
        for key in value if isinstance(value, dict) else ():
            yield {name: item for name, item in value.items() if name != key}
            yield from (value | {key: variant} for variant in list_variants(value[key]))
        if isinstance(value, list) and value:
            yield from ([variant, *value[1:]] for variant in list_variants(value[0]))

    with np.load(path) as archive:
        arrays = dict(archive)
    expected = resume_run(None)
    for header in list_variants(json.loads(arrays["header"].tobytes())):
        np.savez(path, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
        with contextlib.suppress(dmeta.InputError):
            assert_same_search(resume_run(path), expected)


@pytest.mark.parametrize("name", ["batch_size", "evaluated_row_count", "history_length"])
def test_an_index_out_of_range_is_rejected(path, name):
    header, snapshots = read_checkpoint(path)
    snapshots[0]["island.counters"][name] = 10**9
    write_checkpoint(path, header, snapshots)
    with pytest.raises(dmeta.InputError, match="left untouched"):
        resume_run(path)


def test_pickles_are_never_loaded(path):
    header, snapshots = read_checkpoint(path)
    write_checkpoint(path, header, [snapshots[0] | {"island.rng": np.array([{"a": 1}], dtype=object)}])
    with pytest.raises(dmeta.InputError, match="damaged"):
        resume_run(path)


def test_a_later_format_version_is_reported(path):
    header, snapshots = read_checkpoint(path)
    write_checkpoint(path, header | {"format_version": 99}, snapshots)
    with pytest.raises(dmeta.InputError, match="later version"):
        resume_run(path)
