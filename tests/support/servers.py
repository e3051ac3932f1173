"""The programs that only tests run. `make test` sets up their environment."""

import contextlib
import os
import signal
import socket
import subprocess

import httpx
import pytest
from prefect_server import eventually


def servers_python():
    found = os.environ.get("SERVERS_PYTHON")
    return found or pytest.skip("missing program: MLflow's server and others, in SERVERS_PYTHON")


@contextlib.contextmanager
def serving_mlflow(python, folder):
    """Yields the port of the real server, on SQLite."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///mlflow.db"
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}

    def is_up():
        assert server.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
        return False

    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            [python, "-m", "mlflow", "server", *options.split()],
            cwd=folder, env=os.environ | settings, stdout=log, stderr=log, start_new_session=True,
        )  # fmt: skip
    try:
        eventually(is_up, 300)
        yield port
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
