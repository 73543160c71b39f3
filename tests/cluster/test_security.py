import json
import os
import stat
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request

import psutil
import pytest
from distributed.comm import connect

import dmeta
from dmeta.cluster.launch import security

pytestmark = pytest.mark.xdist_group("security")


def list_listening_addresses(client):
    processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
    return {c.laddr for p in processes for c in p.net_connections() if c.status == "LISTEN"}


def fetch_page(url):
    """Return the body, or None for status 404."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            if error.code != 404:
                raise
        return None


def test_every_port_requires_the_key_or_serves_nothing(client):
    addresses = [client.scheduler.address, *client.nthreads()]
    addresses += [nanny.address for nanny in client.cluster.workers.values()]
    http_ports = set(client.run(lambda dask_worker: dask_worker.http_server.port).values())
    http_ports.add(client.cluster.scheduler.http_server.port)
    ports = http_ports | {urllib.parse.urlsplit(address).port for address in addresses}
    assert list_listening_addresses(client) == {("127.0.0.1", port) for port in ports}

    async def request_identity(address, ssl_context):
        comm = await connect(address, timeout=0.3 if ssl_context is foreign else 60, ssl_context=ssl_context)
        await comm.write({"op": "identity"})
        reply = await comm.read()
        await comm.close()
        return reply["type"]

    own = client.connection_args["ssl_context"]
    # It trusts the cluster's certificate, but presents another key.
    foreign = security.create_credentials().to_security().get_connection_args("client")["ssl_context"]
    foreign.load_verify_locations(cadata=client.security.tls_ca_file)
    for address in addresses:
        assert client.sync(request_identity, address, own) in ("Scheduler", "Worker", "Nanny")
        with pytest.raises(OSError):  # noqa: PT011
            client.sync(request_identity, address, foreign)
    for port in http_ports:
        assert json.loads(fetch_page(f"http://127.0.0.1:{port}/sitemap.json")) == {"paths": ["/sitemap.json"]}


def test_the_owner_attaches_by_address_or_file(client, tmp_path):
    address = client.scheduler.address
    (own_file,) = [
        path for path in security.get_key_directory().glob("*.json") if address in path.read_text()
    ]
    assert stat.S_IMODE(own_file.stat().st_mode) == 0o600
    (tmp_path / "scheduler.json").write_text(json.dumps({"address": address}))
    for scheduler in (address, address.removeprefix("tls://"), own_file, tmp_path / "scheduler.json"):
        with dmeta.connect(scheduler) as second:
            assert second.run(os.getpid) == client.run(os.getpid)
    code = "import dmeta, sys\nwith dmeta.connect(sys.argv[1]) as client: print(len(client.nthreads()))"
    assert subprocess.run([sys.executable, "-c", code, address], capture_output=True).stdout.strip() == b"2"
    with pytest.raises(dmeta.ClusterError, match=r"Cannot reach the scheduler .*missing\.json"):
        dmeta.connect(tmp_path / "missing.json")


def test_the_key_file_is_deleted_and_is_optional(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(security.log, "warning", lambda message, *_: warnings.append(message))
    monkeypatch.setattr(security, "get_key_directory", lambda: tmp_path / "keys")
    credentials = security.Credentials("certificate", "key")
    with security.store_scheduler_file("tls://127.0.0.1:1", credentials):
        assert len(list((tmp_path / "keys").iterdir())) == 1
    (tmp_path / "keys").rmdir()
    (tmp_path / "keys").touch()
    with security.store_scheduler_file("tls://127.0.0.1:1", credentials):
        assert "no other process can connect" in warnings[0]


def test_the_dashboard_is_served_only_at_its_secret_url(client):
    url = urllib.parse.urlsplit(dmeta.start_dashboard(client))
    origin, prefix = f"http://{url.netloc}", url.path.split("/")[1]
    assert fetch_page(url.geturl())
    assert all(a in fetch_page(f"{origin}/{prefix}/info/main/workers.html") for a in client.nthreads())
    for path in ("/", "/sitemap.json", "/info/main/workers.html", "/json/identity.json"):
        assert fetch_page(origin + path) is None
