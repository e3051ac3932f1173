"""A small client for Prefect's REST API, which retries and explains its failures."""

import ipaddress
import ssl
import time
import uuid
from typing import Any, Self
from urllib.parse import quote

import httpx

from weightship.errors import InputError, PassingFault, first_line
from weightship.service.settings import setting

# A server on SQLite answers 503 whenever its database is busy.
_TRY_AGAIN = (408, 429, 500, 502, 503, 504)


class NotFound(InputError):
    """The server has no such object."""


class Api:
    """A connection to one server. Send only requests that are harmless to repeat.

    Attributes:
        url: The API's address, without any password in it.
        patience: For how many seconds a request is tried again.
    """

    def __init__(self, url: str, *, patience: float = 30) -> None:
        address = _parse(url)
        self.url = str(address.copy_with(userinfo=b"")).rstrip("/")
        self.patience = patience
        user, colon, password = (setting("api.auth_string") or "").partition(":")
        key, certificates = setting("api.key"), setting("api.ssl_cert_file")
        self._http = httpx.Client(
            base_url=address,
            auth=(user, password) if user or colon else None,
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=max(patience, 5),
            # Loading the system's certificates is slow, and plain HTTP needs none.
            verify=address.scheme == "https" and ssl.create_default_context(cafile=certificates),
            trust_env=not is_loopback(address.host),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    @property
    def ui_url(self) -> str:
        return (setting("ui_url") or self.url.removesuffix("/api") + "/v2").rstrip("/")

    def run_url(self, run_id: object) -> str:
        return f"{self.ui_url}/runs/flow-run/{run_id}"

    def get(self, path: str) -> Any:
        return self.request("GET", path)

    def post(self, path: str, body: object) -> Any:
        return self.request("POST", path, body)

    def request(self, method: str, path: str, body: object = None) -> Any:
        deadline, pause = time.monotonic() + self.patience, 0.25
        while True:
            try:
                response = self._send(method, path, body)
                if response.status_code not in _TRY_AGAIN:
                    return self._content(response)
                fault = f"it answers {response.status_code} {response.reason_phrase}"
            except httpx.TransportError as error:
                fault = first_line(error)
            if time.monotonic() + pause > deadline:
                raise PassingFault(
                    f"The Prefect server at {self.url} cannot be reached: {fault}.\n"
                    "Start it, or correct PREFECT_API_URL."
                )
            time.sleep(pause)
            pause = min(2 * pause, 4)

    def _send(self, method: str, path: str, body: object) -> httpx.Response:
        response = self._http.request(method, quote(path), json=body)
        if response.status_code == httpx.codes.FORBIDDEN and "CSRF" in response.text:
            client = str(uuid.uuid4())
            token = self._content(self._http.get("/csrf-token", params={"client": client}))["token"]
            self._http.headers.update({"Prefect-Csrf-Client": client, "Prefect-Csrf-Token": token})
            response = self._http.request(method, quote(path), json=body)
        return response

    def _content(self, response: httpx.Response) -> Any:
        if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise InputError(
                f"The Prefect server at {self.url} refuses access.\n"
                "Set PREFECT_API_AUTH_STRING to its user:password (for Cloud, PREFECT_API_KEY)."
            )
        if response.status_code == httpx.codes.NOT_FOUND:
            raise NotFound(
                f"{self.url} does not know {response.url.path}.\n"
                "Check PREFECT_API_URL; it usually ends in /api."
            )
        if not response.is_success:
            raise InputError(
                f"The Prefect server at {self.url} answers {response.status_code}: "
                f"{response.text[:600] or response.reason_phrase}"
            )
        try:
            return response.json() if response.content else None
        except ValueError:
            raise InputError(
                f"{self.url} is not a Prefect API.\nCheck PREFECT_API_URL; it usually ends in /api."
            ) from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _parse(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url)
        if address.scheme in ("http", "https") and address.host:
            return address
    except httpx.InvalidURL:
        pass
    raise InputError("PREFECT_API_URL is not an address such as http://127.0.0.1:4200/api.")
