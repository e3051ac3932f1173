"""Finds the Prefect server to talk to, and the password to send there.

A running `weightship serve` keeps its address and its generated password in two files in Prefect's
home, where the user's other commands find them. Whoever has that password can run code as the user.
A login is the text `user:password`.
"""

import contextlib
import fcntl
import ipaddress
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from ..errors import InputError
from .settings import prefect_home, setting

_ADDRESS_FILE = "weightship-server"


@dataclass(frozen=True)
class Access:
    """How to reach a server.

    Attributes:
        url: The API's address, which may be shown.
        login: The `user:password` to send there, if any.
        is_own: Whether this user's weightship runs the server.
    """

    url: str
    login: str | None = field(repr=False)
    is_own: bool


def find_server() -> str | None:
    """Returns Prefect's configured API URL, or that of a running `weightship serve`, or None."""
    return setting("api.url") or _served_url()


def require_server() -> str:
    """Returns Prefect's configured API URL, or else that of a running `weightship serve`.

    Raises InputError if there is neither.
    """
    if url := find_server():
        return url
    raise InputError(
        "No Prefect server is configured.\n"
        "Set PREFECT_API_URL, as in http://127.0.0.1:4200/api, or start `weightship serve`."
    )


def access_to(url: str) -> Access:
    """Returns the address and the `user:password` with which to reach the Prefect server at `url`.

    The login is PREFECT_API_AUTH_STRING, or else the one in the URL. With neither, the login of a
    running `weightship serve` is used, but only if `url` is that server's address.
    """
    address, in_url = split_login(url)
    login = setting("api.auth_string") or in_url or None
    served = _served_url()
    if served and _is_same_server(address, served):
        # The server's own address is used: `localhost` means both 127.0.0.1 and ::1, and a
        # stranger may listen on the other one.
        return Access(served, login or configured_login() or stored_login(), is_own=True)
    return Access(address, login, is_own=False)


@contextlib.contextmanager
def advertise_server(url: str) -> Iterator[None]:
    """Lets the user's other commands find the server at `url`, during the `with` block.

    The URL is written to a file that stays locked. Raises InputError if another server has the
    lock.
    """
    with (prefect_home() / _ADDRESS_FILE).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another server is starting in {prefect_home()}.") from None
        file.truncate(0)
        file.write(url)
        file.flush()
        yield


def is_loopback(host: str) -> bool:
    """Tells whether a host is `localhost` or a loopback address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def split_login(url: str) -> tuple[str, str]:
    """Splits a URL into the address, which may be shown, and its `user:password`, or "" for none.

    httpx and Prefect log the addresses that they are given, so they get only the first part. Raises
    InputError unless the URL is a plain HTTP or HTTPS address.
    """
    with contextlib.suppress(httpx.InvalidURL):
        address = httpx.URL(url)
        # An unescaped `/`, `?` or `#` in a password would leave the rest of it in these parts.
        is_plain = not (address.query or address.fragment or "@" in address.path)
        if address.scheme in ("http", "https") and address.host and is_plain:
            login = f"{address.username}:{address.password}" if address.userinfo else ""
            return str(address.copy_with(userinfo=b"")).rstrip("/"), login
    raise InputError(
        "PREFECT_API_URL is not an address such as http://127.0.0.1:4200/api.\n"
        "A user:password belongs in PREFECT_API_AUTH_STRING."
    )


def password_file() -> Path:
    """Returns the path of the file that holds the generated login of `weightship serve`."""
    return prefect_home().absolute() / "weightship-password"


def configured_login() -> str | None:
    """Returns the `user:password` that PREFECT_SERVER_API_AUTH_STRING sets, or None."""
    return setting("server.api.auth_string")


def new_login() -> str:
    """Returns a new `user:password` for a Prefect server: "weightship", with a random password."""
    return f"weightship:{secrets.token_hex(16)}"


def stored_login() -> str | None:
    """Returns the `user:password` that `weightship serve` generated and stored in Prefect's home.

    Returns None if the file is empty or cannot be read.
    """
    with contextlib.suppress(OSError, UnicodeError):
        return password_file().read_text().strip() or None
    return None


def ensure_stored_login() -> str:
    """Returns the stored `user:password` of `weightship serve`, and first makes one if need be.

    It lies in a file in Prefect's home. Raises InputError if other users have access to that file,
    or if it cannot be used.
    """
    path = password_file()
    hint = "Delete it, and a new one is made; or set PREFECT_SERVER_API_AUTH_STRING."
    try:
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & 0o077:
                raise InputError(f"Other users have access to the password in {path}.\n{hint}")
            fcntl.flock(file, fcntl.LOCK_EX)
            if not (login := file.read().strip()):
                login = new_login()
                file.write(f"{login}\n")
            return login
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not text"
        raise InputError(f"Cannot keep the password in {path}: {reason}.\n{hint}") from None


def _served_url() -> str | None:
    """Returns the API URL of a running `weightship serve`, or None.

    The server writes its URL to a file in Prefect's home, and keeps that locked. An unlocked file
    is ignored: its server has stopped, and anyone may have taken the port.
    """
    with contextlib.suppress(OSError), (prefect_home() / _ADDRESS_FILE).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read() or None
    return None


def _is_same_server(address: str, served: str) -> bool:
    """Tells whether the URL `address` equals `served`, the URL of a running `weightship serve`.

    In `address`, `localhost` and 0.0.0.0 also match 127.0.0.1 and ::1.
    """
    named, own = httpx.URL(address), httpx.URL(served)
    is_alias = named.host in ("localhost", "0.0.0.0") and own.host in ("127.0.0.1", "::1")
    return (named.copy_with(host=own.host) if is_alias else named) == own
