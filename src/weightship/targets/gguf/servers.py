"""Starts llama-server or Ollama for the length of a check."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import httpx

from weightship.errors import CheckFailed
from weightship.processes.supervised import start_program

START_SECONDS = 600


@contextlib.contextmanager
def serving(
    command: Sequence[str | Path], environment: Mapping[str, str], client: httpx.Client, ready: str
) -> Iterator[None]:
    """Runs a server during the block, which starts once `client` gets an answer for `ready`."""
    with start_program(command, env=environment) as server:
        if not server.wait_until(lambda: _answers(client, ready), START_SECONDS):
            # Both programs log the cause first, and then its consequences.
            errors = [line for line in server.output().splitlines() if "error" in line.lower()]
            quoted = errors[:3] or server.tail(3)
            raise CheckFailed("\n".join([f"{Path(command[0]).name} did not start:", *quoted]))
        yield


def _answers(client: httpx.Client, path: str) -> bool:
    try:
        return client.get(path).is_success
    except httpx.TransportError:
        return False
