import errno
import fcntl
import re
import resource
import socket

import numpy as np
import pytest
import xarray

import dmeta
from dmeta import files
from dmeta.storage.study import read_study


@pytest.fixture(params=[errno.ENOLCK, errno.ENOSYS, 524])
def without_flock(request, monkeypatch):
    def fail_flock(*arguments):
        raise OSError(request.param, "flock is not supported")

    monkeypatch.setattr(fcntl, "flock", fail_flock)


@pytest.mark.usefixtures("without_flock")
def test_without_flock_the_lock_of_a_killed_run_on_another_node_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LEASE_SECONDS", 0.2)
    lease_path = tmp_path / ".run.npz.lease"
    with files.claiming(tmp_path / "run.npz"):
        foreign_lease = re.sub(re.escape(socket.gethostname()), "other-node", lease_path.read_text())
    assert "other-node" in foreign_lease
    assert not list(tmp_path.iterdir())
    lease_path.write_text(foreign_lease)
    with files.claiming(tmp_path / "run.npz"):
        assert "other-node" not in lease_path.read_text()


def test_a_locked_path_is_rejected_until_it_is_released(tmp_path):
    path = tmp_path / "run.npz"
    with files.claiming(path), pytest.raises(dmeta.InputError, match="Another run"), files.claiming(path):
        pass
    with files.claiming(path):
        assert (tmp_path / ".run.npz.lock").exists()


def test_a_full_disk_leaves_the_previous_netcdf_file(tmp_path):
    path, limits = tmp_path / "data.nc", resource.getrlimit(resource.RLIMIT_FSIZE)
    expected = xarray.Dataset({"x": ("row", [1, 2]), "is_valid": ("row", [True, False])})
    files.write_netcdf(expected, path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"/data\.nc"):
            files.write_netcdf(xarray.Dataset({"x": ("row", np.arange(10_000))}), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    xarray.testing.assert_identical(xarray.load_dataset(path), expected)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:500], lambda data: data])
def test_a_damaged_file_or_another_dataset_is_not_a_study(tmp_path, damage):
    path = tmp_path / "study.nc"
    files.write_netcdf(xarray.Dataset({"x": ("row", [1, 2])}), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(dmeta.InputError, match="not a dmeta study"):
        read_study(path)
