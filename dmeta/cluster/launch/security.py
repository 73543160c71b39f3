"""Keep a cluster private to its owner: a temporary TLS key, and no public HTTP pages."""

import contextlib
import datetime
import importlib.util
import json
import logging
import os
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from dmeta.cluster.launch.termination import call_on_termination
from dmeta.errors import ClusterError

# Dask serves HTTP on every interface unless given an address, even with its dashboard off.
LOOPBACK_ADDRESS = "127.0.0.1:0"
# Dask's HTTP pages show logs, call stacks and task names to anyone, without TLS.
NO_HTTP_ROUTES: dict[str, Any] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
STATUS_ROUTES = [
    "distributed.http.scheduler.info",
    "distributed.http.scheduler.json",
    "distributed.http.statics",
]
ROLES = ("scheduler", "worker", "client")
CERTIFICATE_VALIDITY = datetime.timedelta(days=3650)  # before and after its creation

log = logging.getLogger("dmeta")


class Credentials(NamedTuple):
    """A self-signed certificate and its private key, in PEM format, which all roles of one cluster use."""

    certificate: str
    key: str

    def to_dask_config(self) -> dict[str, Any]:
        config = {
            "distributed.comm.require-encryption": True,
            "distributed.comm.tls.ca-file": self.certificate,
        }
        for role in ROLES:
            config[f"distributed.comm.tls.{role}.cert"] = self.certificate
            config[f"distributed.comm.tls.{role}.key"] = self.key
        return config

    def to_security(self) -> Any:
        from distributed import Security

        certificates = {f"tls_{role}_cert": self.certificate for role in ROLES}
        keys = {f"tls_{role}_key": self.key for role in ROLES}
        return Security(require_encryption=True, tls_ca_file=self.certificate, **certificates, **keys)


def create_credentials() -> Credentials:
    """Unlike Dask's temporary certificate, this one is also valid on a node whose clock is behind."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name.from_rfc4514_string("CN=dmeta")
    validity = (now - CERTIFICATE_VALIDITY, now + CERTIFICATE_VALIDITY)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *validity)
    pem = serialization.Encoding.PEM
    return Credentials(
        builder.sign(key, hashes.SHA256()).public_bytes(pem).decode(),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode(),
    )


def get_key_directory() -> Path:
    return platformdirs.user_cache_path("dmeta") / "keys"


def create_key_directory() -> Path:
    directory = get_key_directory()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def _get_scheduler_file(address: str) -> Path:
    """The name includes the host, because several hosts can share a home directory."""
    return get_key_directory() / f"{socket.gethostname()}-{address.rpartition(':')[2]}.json"


@contextlib.contextmanager
def store_scheduler_file(address: str, credentials: Credentials) -> Iterator[None]:
    """Keep `address` and `credentials` in a file that only this user can read, during the block."""
    path = _get_scheduler_file(address)
    try:
        create_key_directory()
        path.unlink(missing_ok=True)
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            json.dump({"address": address, "credentials": credentials}, file)
    except OSError as error:
        log.warning("Cannot write %s (%s), so no other process can connect.", path, error.strerror)
    try:
        with call_on_termination(path.unlink):
            yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def connect(scheduler: str | os.PathLike[str]) -> Any:
    """Return a new `distributed.Client` of `scheduler`, which is an address or a scheduler file.

    It finds the key of a `local_cluster` or `slurm_cluster` that this user started on this machine. Any
    other cluster takes its TLS settings from Dask's configuration.
    """
    from distributed import Client

    address = os.fspath(scheduler)
    try:
        if "://" not in address and (":" not in address or Path(address).exists()):
            # Dask would wait indefinitely for a missing file.
            address = json.loads(Path(address).expanduser().read_text())["address"]
        address, security = _find_security(address)
        return Client(address, security=security, timeout=10)
    except (OSError, ValueError, KeyError, RuntimeError, TypeError) as error:
        raise ClusterError(f"Cannot reach the scheduler {scheduler}: {error}") from None


def _find_security(address: str) -> tuple[str, Any]:
    """Return the full address and the `Security` of this user's cluster at `address`, if there is one."""
    with contextlib.suppress(OSError):
        stored = json.loads(_get_scheduler_file(address).read_text())
        if address.removeprefix("tls://").replace("localhost:", "127.0.0.1:") == stored[
            "address"
        ].removeprefix("tls://"):
            return stored["address"], Credentials(*stored["credentials"]).to_security()
    return address, None


def start_dashboard(client: Any) -> str:
    """Serve the dashboard of a cluster that dmeta started, and return its secret URL.

    The URL is on the loopback interface of the scheduler's machine, and replaces any earlier one. Without
    bokeh it leads to Dask's plain status pages.
    """
    from dmeta.cluster import dask_compat

    prefix, page = f"/{secrets.token_hex(16)}", "info/main/workers.html"
    port = client.run_on_scheduler(dask_compat.serve_http_routes, STATUS_ROUTES, prefix)
    if importlib.util.find_spec("bokeh"):
        client.run_on_scheduler(dask_compat.serve_bokeh_dashboard, prefix)
        page = "status"
    return f"http://127.0.0.1:{port}{prefix}/{page}"
