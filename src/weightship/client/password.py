"""The password of a server that weightship starts. Whoever has it can run code as the user."""

import contextlib
import fcntl
import os
import secrets
from pathlib import Path

from ..errors import InputError
from .settings import prefect_home, setting


def password_file() -> Path:
    return prefect_home().absolute() / "weightship-password"


def chosen_login() -> str | None:
    """The `user:password` that the user has set for servers."""
    return setting("server.api.auth_string")


def new_login() -> str:
    return f"weightship:{secrets.token_hex(16)}"


def stored_login() -> str | None:
    with contextlib.suppress(OSError, UnicodeError):
        return password_file().read_text().strip() or None
    return None


def keep_login() -> str:
    """The `user:password` in the password file, which the first call writes."""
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
