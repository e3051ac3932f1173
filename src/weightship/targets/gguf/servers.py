"""Starts llama-server or Ollama for the length of a check."""

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import httpx

from weightship.errors import CheckFailed
from weightship.processes.supervised import tethered

START_SECONDS = 600


@contextlib.contextmanager
def serving(
    command: Sequence[str | Path], environment: Mapping[str, str], client: httpx.Client, ready: str
) -> Iterator[None]:
    """Waits until `client` gets an answer for the path `ready`."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            tethered(command),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,
        ) as process,
    ):
        deadline = time.monotonic() + START_SECONDS
        while not _answers(client, ready):
            if process.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                lines = log.read().decode(errors="replace").strip().splitlines()
                said = [line for line in lines if "error" in line.lower()][:3] or lines[-3:]
                raise CheckFailed("\n".join([f"{Path(command[0]).name} did not start:", *said]))
            time.sleep(0.05)
        yield


def _answers(client: httpx.Client, path: str) -> bool:
    try:
        return client.get(path).is_success
    except httpx.TransportError:
        return False
