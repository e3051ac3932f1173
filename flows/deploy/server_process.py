"""The process of a server that weightship starts: `python -m ... embedded|full SOCKET_FD`.

It stops when its standard input closes, so it never outlives its parent.
"""

import asyncio
import gc
import os
import socket
import sys
import threading
from typing import Any

from weightship.processes.supervised import exit_with_parent

_GRACE_SECONDS = 15
_BUSY = 503
_BUSY_RETRIES = 20


def main(kind: str, descriptor: str) -> None:
    """Serves Prefect's API on an inherited socket until the parent process stops it, then exits.

    `kind` is "full" for a server with the UI and the scheduler, or "embedded" for one without.
    `descriptor` is the file descriptor of the listening socket.
    """
    should_stop = exit_with_parent(_GRACE_SECONDS)

    gc.disable()  # Start-up makes many objects and hardly any garbage.
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    app = create_app(ephemeral=kind == "embedded", final=True)
    origins = get_current_settings().server.api.cors_allowed_origins.split(",")
    gc.freeze()
    gc.enable()
    server = uvicorn.Server(
        uvicorn.Config(
            OwnOriginOnly(RetryWhenBusy(app), origins),
            log_level="warning",
            lifespan="on",
            timeout_graceful_shutdown=2,
        )
    )

    def stop_when_told() -> None:
        should_stop.wait()
        server.should_exit = True

    threading.Thread(target=stop_when_told, daemon=True).start()
    if not should_stop.is_set():
        server.run(sockets=[socket.socket(fileno=int(descriptor))])
    # The database is closed by now, and unloading Prefect would keep the parent waiting.
    os._exit(0)


class OwnOriginOnly:
    """ASGI middleware that shuts out requests from web pages of another origin.

    Such a request loses its password, and such a websocket is closed. CORS alone only hides
    answers: it stops neither a websocket nor a write with no preflight.
    """

    def __init__(self, app: Any, allowed: list[str]) -> None:
        self._app = app
        self._allowed = allowed

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        """Passes an ASGI request on to the app, without its password if its origin is not allowed.

        A websocket from such an origin is closed instead.
        """
        if scope["type"] == "lifespan" or self._is_allowed(dict(scope["headers"])):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [header for header in scope["headers"] if header[0] != b"authorization"]
            await self._app(scope | {"headers": headers}, receive, send)

    def _is_allowed(self, headers: dict[bytes, bytes]) -> bool:
        """Tells whether a request's `Origin` is absent, this server's own, or an allowed one."""
        origin = headers.get(b"origin")
        return (
            origin is None
            # Through a tunnel or a proxy, the server goes by a name that it does not know.
            or origin.partition(b"://")[2] == headers.get(b"host")
            or headers.get(b"sec-fetch-site") == b"same-origin"
            or origin.decode("latin-1") in self._allowed
            or "*" in self._allowed
        )


class RetryWhenBusy:
    """ASGI middleware that repeats a request which the app answers with 503.

    Prefect gives that answer, after a rollback, whenever two writes to SQLite collide. Its client
    then sleeps for seconds, and its UI does not try again, so the form starts no run.
    """

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        """Passes an ASGI request on to the app, and retries up to 20 times while it answers 503."""
        received: list[Any] = []
        for attempt in range(_BUSY_RETRIES if scope["type"] == "http" else 0):
            if await self._try_request(dict(scope), _replaying_receive(received, receive), send):
                return
            await asyncio.sleep(0.02 * (attempt + 1))
        await self._app(scope, _replaying_receive(received, receive), send)

    async def _try_request(self, scope: dict[str, Any], receive: Any, send: Any) -> bool:
        """Passes a request to the app once. If the answer is 503, drops it and returns False."""
        is_busy = False

        async def send_unless_busy(message: dict[str, Any]) -> None:
            nonlocal is_busy
            is_busy = is_busy or message.get("status") == _BUSY
            if not is_busy:
                await send(message)

        try:
            await self._app(scope, receive, send_unless_busy)
        except Exception:  # Starlette raises what it has just answered, for the log.
            if not is_busy:
                raise
        return not is_busy


def _replaying_receive(received: list[Any], receive: Any) -> Any:
    """Returns an ASGI `receive` that first repeats the messages in `received`, and then reads on.

    Each further part of the request's body is added to `received`, for the next attempt.
    """
    earlier = iter(received.copy())

    async def replay() -> Any:
        if (message := next(earlier, None)) is None:
            message = await receive()
            if message["type"] == "http.request":
                received.append(message)
        return message

    return replay


if __name__ == "__main__":
    main(*sys.argv[1:])
