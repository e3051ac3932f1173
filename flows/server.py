"""The process of a server that weightship starts: `python -m ... embedded|full SOCKET_FD`.

It stops when its standard input closes, so it never outlives its parent.
"""

import gc
import os
import socket
import sys
import threading

_GRACE_SECONDS = 15


def main(kind: str, descriptor: str) -> None:
    orphaned = threading.Event()
    threading.Thread(target=_watch_parent, args=[orphaned], daemon=True).start()

    gc.disable()  # Start-up makes many objects and hardly any garbage.
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=kind == "embedded", final=True)
    gc.freeze()
    gc.enable()
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="warning", lifespan="on", timeout_graceful_shutdown=2)
    )

    def stop_when_orphaned() -> None:
        orphaned.wait()
        server.should_exit = True

    threading.Thread(target=stop_when_orphaned, daemon=True).start()
    if not orphaned.is_set():
        server.run(sockets=[socket.socket(fileno=int(descriptor))])
    # The database is closed by now, and unloading Prefect would keep the parent waiting.
    os._exit(0)


def _watch_parent(orphaned: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    orphaned.set()
    threading.Event().wait(_GRACE_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
