"""Starts a Prefect server of our own, and points Prefect's client at a server.

Our own server always has a password, and by default uses the SQLite database in Prefect's home. It
runs in a child process: see server_process.py. Importing this module imports no Prefect.
"""

import contextlib
import os
import re
import socket
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from weightship.client.access import (
    Access,
    advertise_server,
    configured_login,
    ensure_stored_login,
    is_loopback,
    new_login,
)
from weightship.client.api import configured_ui_url
from weightship.client.settings import NO_TELEMETRY, prefect_home, setting
from weightship.errors import Error, InputError, listed
from weightship.processes.supervised import Child, start_module

LOOPBACK = "127.0.0.1"
_START_SECONDS = 600  # A first start creates the database, on a machine that may be training.
_STOP_SECONDS = 20

_DEFAULTS = {
    # Relative, so that the UI works through a tunnel or from another host.
    "PREFECT_SERVER_UI_API_URL": "/api",
    # Leases kept in memory are lost in a restart, and their slots then stay taken.
    "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": (
        "prefect.server.concurrency.lease_storage.filesystem"
    ),
    "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "5",
    # Prefect rounds this one down to whole seconds, and at zero it spins on a whole core.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "0.25",
}


@dataclass(frozen=True)
class OwnServer:
    """A server that this process started. It may not be answering yet."""

    access: Access
    child: Child

    @property
    def url(self) -> str:
        """Returns the address of the Prefect server's API."""
        return self.access.url

    def _is_ready(self) -> bool:
        """Tells whether the server answers its health check."""
        try:
            with httpx.Client(trust_env=False, verify=False, timeout=5) as http:
                return http.get(f"{self.url}/health").is_success
        except httpx.TransportError:
            return False

    def wait_until_ready(self) -> None:
        """Returns once the server answers. Raises if it stops first, or takes too long."""
        if not self.child.wait_until(self._is_ready, _START_SECONDS):
            self.check_alive()
            raise Error(f"The Prefect server did not start within {_START_SECONDS} seconds.")

    def check_alive(self) -> None:
        """Raises an error that quotes the end of the server's log, if the server has stopped."""
        if not self.child.is_running:
            tail = listed(self.child.tail(4))
            raise Error(f"The Prefect server in {prefect_home()} stopped:{tail}")


def check_exposure(host: str) -> None:
    """Raises InputError if `host` is not loopback, and the user has set no Prefect password.

    A server there faces other machines. The password is set in PREFECT_SERVER_API_AUTH_STRING.
    """
    if not is_loopback(host) and not configured_login():
        raise InputError(
            f"On {host}, the server is for other machines, so it needs a password that they know.\n"
            "Set PREFECT_SERVER_API_AUTH_STRING to user:password, or leave out --host."
        )


def embedded_server() -> contextlib.AbstractContextManager[OwnServer]:
    """Returns a context manager that runs a Prefect server on a free loopback port, for one run.

    It has no UI and no scheduler, and a password that is not stored.
    """
    return _start_server(LOOPBACK, 0, "embedded", new_login)


@contextlib.contextmanager
def full_server(host: str, port: int) -> Iterator[OwnServer]:
    """Runs a Prefect server with the UI and the scheduler, for the length of the block.

    Meanwhile its URL is recorded, so that other weightship commands find it through `find_server`.
    It may not be answering yet when it is yielded.
    """
    check_exposure(host)
    with (
        _start_server(host, port, "full", ensure_stored_login) as server,
        advertise_server(server.url),
    ):
        yield server


def client_environment(access: Access) -> dict[str, str]:
    """Returns the environment variables that point Prefect's client at a server."""
    variables = {**NO_TELEMETRY, "PREFECT_API_URL": access.url}
    if access.login:
        variables["PREFECT_API_AUTH_STRING"] = access.login
    if ui_url := configured_ui_url():
        variables["PREFECT_UI_URL"] = ui_url
    proxies, host = urllib.request.getproxies(), httpx.URL(access.url).host
    if access.is_own and proxies and proxies.get("no") != "*":
        # Prefect's client would hand the password to a proxy, even for a loopback address.
        variables["no_proxy"] = ",".join(filter(None, (proxies.get("no"), host)))
    return variables


@contextlib.contextmanager
def connected_to(access: Access) -> Iterator[None]:
    """Imports Prefect, and points it and its child processes at a server within this block."""
    variables = client_environment(access)
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        import prefect.main  # noqa: F401
        from prefect.settings import temporary_settings

        # For a process that had imported Prefect already, and so read the environment.
        updates: dict[Any, str] = {"api.url": variables["PREFECT_API_URL"]}
        if auth := variables.get("PREFECT_API_AUTH_STRING"):
            updates["api.auth_string"] = auth
        if ui_url := variables.get("PREFECT_UI_URL"):
            updates["ui_url"] = ui_url
        with temporary_settings(updates):
            yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def _start_server(
    host: str, port: int, kind: str, make_login: Callable[[], str]
) -> Iterator[OwnServer]:
    """Starts a Prefect server in a child process, and stops it when the block ends.

    The server is yielded at once, and may not be answering yet.

    Args:
        host: The address to listen on.
        port: The port, or 0 for any free one.
        kind: "full" for a server with the UI and the scheduler, or "embedded" for one without.
        make_login: Gives the `user:password`, if the user has configured none.
    """
    _check_database_url()
    _make_home()
    login = configured_login() or make_login()
    # Bound here: a port that is taken fails at once, and a free one cannot be lost meanwhile.
    with _listen(host, port) as listener:
        access = Access(_api_url(listener), login, is_own=True)
        child = start_module(
            "weightship.flows.deploy.server_process",
            kind,
            str(listener.fileno()),
            env=_server_environment(access),
            pass_fds=[listener.fileno()],
            # Ctrl-C must not stop the server before the run's last state is recorded.
            grace_seconds=_STOP_SECONDS,
        )
    with child:
        yield OwnServer(access, child)


def _check_database_url() -> None:
    """Raises InputError if the password in Prefect's database URL holds an unescaped `@`.

    SQLAlchemy ends a password at its first `@`, and quotes the rest when it cannot connect.
    """
    url = setting("server.database.connection_url") or setting("api.database.connection_url")
    if url and re.search(r"://[^:/]*:[^@]*@[^?]*@", url):
        raise InputError(
            "The password in PREFECT_SERVER_DATABASE_CONNECTION_URL holds an @.\nWrite it as %40."
        )


def _make_home() -> None:
    """Creates Prefect's home folder, for this user alone, if it does not exist."""
    try:
        prefect_home().mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot keep the history of runs in {prefect_home()}: {error.strerror}.\n"
            "Set PREFECT_HOME to a folder that you can write to."
        ) from error


def _listen(host: str, port: int) -> socket.socket:
    """Returns a socket that listens on the address, or raises InputError if it cannot be bound."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}.\n"
            "Choose another with --port, or set PREFECT_API_URL to use a server that is there."
        ) from error


def _api_url(listener: socket.socket) -> str:
    """Returns the API's URL for a listening socket. A wildcard address is replaced by loopback."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/api" if ":" in host else f"http://{host}:{port}/api"


def _server_environment(access: Access) -> dict[str, str]:
    """Returns the environment variables for the Prefect server's child process.

    The user's variables override weightship's defaults. A few override the user's in turn, such as
    the server's URL and password.
    """
    assert access.login
    return {
        **_DEFAULTS,
        # Prefect would unpack the UI into its own package, which may be read-only.
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(prefect_home() / "ui"),
        **os.environ,
        **client_environment(access),
        "PREFECT_SERVER_API_AUTH_STRING": access.login,
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": _allowed_origins(access.url),
    }


def _allowed_origins(url: str) -> str:
    """Returns the CORS origins whose pages may call the Prefect server, separated by commas.

    They are those that the user has set, or else the origins of the server's `url` and of
    PREFECT_UI_URL, its address behind a proxy. Prefect's own default is any origin.
    """
    chosen = setting("server.api.cors_allowed_origins") or setting("server.cors_allowed_origins")
    own = map(urllib.parse.urlsplit, filter(None, (url, configured_ui_url())))
    return chosen or ",".join(f"{each.scheme}://{each.netloc}" for each in own)
