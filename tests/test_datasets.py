import functools
import hashlib
import http.server
import threading

import pooch
import pytest

import dmeta
from dmeta.datasets import fetch

CONTENT = b"A 1 B\n"
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """The address of a loopback server that serves tmp_path, with an empty cache and no DMETA_DATA."""
    monkeypatch.delenv("DMETA_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache" / name)
    (tmp_path / "served.sif").write_bytes(CONTENT)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_file_is_downloaded_once(server_url, tmp_path):
    path = fetch("logic/a/network.sif", f"{server_url}/served.sif", SHA256)
    assert path == tmp_path / "cache/dmeta/logic/a/network.sif"
    (tmp_path / "served.sif").unlink()
    assert fetch("logic/a/network.sif", f"{server_url}/served.sif", SHA256).read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("name", "sha256", "cause"), [("served.sif", "0" * 64, "checksum"), ("gone.sif", SHA256, "HTTPError")]
)
def test_a_failed_download_names_the_workaround_and_leaves_no_file(server_url, tmp_path, name, sha256, cause):
    with pytest.raises(dmeta.InputError, match=f"{cause}.* set DMETA_DATA"):
        fetch("network.sif", f"{server_url}/{name}", sha256)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_the_data_directory_replaces_downloads(server_url, tmp_path, monkeypatch):
    monkeypatch.setenv("DMETA_DATA", str(tmp_path))
    assert fetch("served.sif", f"{server_url}/gone.sif", SHA256) == tmp_path / "served.sif"
    with pytest.raises(dmeta.InputError, match="DMETA_DATA is set, but"):
        fetch("other.sif", f"{server_url}/served.sif", SHA256)
