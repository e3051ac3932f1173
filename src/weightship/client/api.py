"""A small client for Prefect's REST API, which retries and explains its failures."""

import base64
import re
import ssl
import time
import uuid
from typing import Any, Self
from urllib.parse import quote

import httpx

from ..errors import InputError, TransientError, first_line
from ..redaction import redacted
from .access import Access, access_to, is_loopback, password_file
from .settings import setting

# A server on SQLite answers 503 whenever its database is busy.
_TRY_AGAIN = (408, 429, 500, 502, 503, 504)
_CLOUD = r"https://api\.(prefect\.cloud)/api/accounts/([^/]+)/workspaces/([^/]+)"


class NotFound(InputError):
    """The server has no such object."""


class Api:
    """A connection to one Prefect server. Send only requests that are harmless to repeat.

    Attributes:
        access: The server's address and login.
        url: The API's address, without any password in it.
        timeout: For how many seconds a request is tried again.
    """

    def __init__(self, server: Access | str, *, timeout: float = 30) -> None:
        """Makes a client for a Prefect server, which retries requests for `timeout` seconds."""
        self.access = access_to(server) if isinstance(server, str) else server
        self.url = self.access.url
        self.timeout = timeout
        address, certificates = httpx.URL(self.url), setting("api.ssl_cert_file")
        self._http = httpx.Client(
            base_url=address,
            headers=_authorization(self.access.login),
            timeout=max(timeout, 5),
            # Loading the system's certificates is slow, and plain HTTP needs none.
            verify=address.scheme == "https" and ssl.create_default_context(cafile=certificates),
            trust_env=not is_loopback(address.host),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Closes the HTTP connections to the server."""
        self._http.close()

    @property
    def ui_url(self) -> str:
        """Returns the address of the server's UI, for links."""
        return ui_url_of(self.url)

    def run_url(self, run_id: object) -> str:
        """Returns the address of a flow run's page in the UI."""
        return f"{self.ui_url}/runs/flow-run/{run_id}"

    def get(self, path: str) -> Any:
        """Sends a GET request to Prefect's API, with retries, and returns the parsed JSON."""
        return self.request("GET", path)

    def post(self, path: str, body: object) -> Any:
        """Posts `body` as JSON to Prefect's API, with retries, and returns the parsed answer."""
        return self.request("POST", path, body)

    def request(self, method: str, path: str, body: object = None) -> Any:
        """Sends a request, and returns the answer's parsed JSON, or None for an empty answer.

        While the server is unreachable or busy, the request is repeated, with growing pauses.

        Raises:
            TransientError: The server did not take the request in time.
            NotFound: The server has no such object.
            InputError: The server refused the request, or is no Prefect API.
        """
        deadline, pause = time.monotonic() + self.timeout, 0.25
        while True:
            try:
                response = self._send(method, path, body)
                if response.status_code not in _TRY_AGAIN:
                    return self._parse_response(response)
                fault = f"it answers {response.status_code} {response.reason_phrase}"
            except httpx.LocalProtocolError:  # Its text quotes the header, and so the key.
                raise InputError(
                    "PREFECT_API_KEY cannot be sent.\nRemove the line break or space from it."
                ) from None
            except httpx.TransportError as error:
                fault = first_line(error)
            if time.monotonic() + pause > deadline:
                raise TransientError(
                    f"The Prefect server at {self.url} cannot be reached: {fault}.\n"
                    "Start it, or correct PREFECT_API_URL."
                )
            time.sleep(pause)
            pause = min(2 * pause, 4)

    def _send(self, method: str, path: str, body: object) -> httpx.Response:
        """Sends a request, and sends it again with a CSRF token if the server asks for one."""
        response = self._http.request(method, quote(path), json=body)
        if response.status_code == httpx.codes.FORBIDDEN and "CSRF" in response.text:
            client = str(uuid.uuid4())
            token = self._parse_response(self._http.get("/csrf-token", params={"client": client}))[
                "token"
            ]
            self._http.headers.update({"Prefect-Csrf-Client": client, "Prefect-Csrf-Token": token})
            response = self._http.request(method, quote(path), json=body)
        return response

    def _parse_response(self, response: httpx.Response) -> Any:
        """Returns a response's parsed JSON, or None if its body is empty.

        Raises an InputError that explains a failed response, or one that is not JSON.
        """
        if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            advice = (
                "Set PREFECT_API_AUTH_STRING to its user:password (for Cloud, PREFECT_API_KEY)."
            )
            if self.access.is_own:
                advice = (
                    "Set PREFECT_API_AUTH_STRING to the user:password that it was started with. "
                    f"If it was given none, set none: the one in {password_file()} is then used."
                )
            raise InputError(f"The Prefect server at {self.url} refuses access.\n{advice}")
        if response.status_code == httpx.codes.NOT_FOUND:
            raise NotFound(
                f"{self.url} does not know {response.url.path}.\n"
                "Check PREFECT_API_URL; it usually ends in /api."
            )
        if not response.is_success:
            raise InputError(
                f"The Prefect server at {self.url} answers {response.status_code}: "
                f"{redacted(response.text)[:600] or response.reason_phrase}"
            )
        try:
            return response.json() if response.content else None
        except ValueError:
            raise InputError(
                f"{self.url} is not a Prefect API.\nCheck PREFECT_API_URL; it usually ends in /api."
            ) from None


def _authorization(login: str | None) -> dict[str, str]:
    """Returns the Authorization header for `login`, a `user:password`, or else for PREFECT_API_KEY.

    The dict is empty if neither is set.
    """
    if login:
        return {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
    key = setting("api.key")
    return {"Authorization": f"Bearer {key}"} if key else {}


def ui_url_of(api_url: str) -> str:
    """Returns the address of a server's UI: the configured one, or one derived from the API's."""
    if configured := configured_ui_url():
        return configured
    if cloud := re.fullmatch(_CLOUD, api_url):
        return "https://app.{}/account/{}/workspace/{}".format(*cloud.groups())
    return api_url.removesuffix("/api") + "/v2"


def configured_ui_url() -> str | None:
    """Returns PREFECT_UI_URL for use in links, or None if it is not set.

    Any login in it is removed, since a browser asks for the password itself.
    """
    url = setting("ui_url")
    return url and redacted(url).replace("://***@", "://").rstrip("/")
