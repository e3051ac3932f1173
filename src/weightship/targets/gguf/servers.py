"""Starts llama-server and Ollama for a check, apart from the user's own settings and models."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import httpx

from weightship.errors import CheckFailed
from weightship.processes.supervised import start_program
from weightship.targets.gguf.installation import LlamaCpp

OLLAMA_MODEL = "release"  # The name of the one model that `ollama_server` has.
ANSWER_SECONDS = 3 * 3600
_START_SECONDS = 600
# None of these changes an answer. Without repacking or a warm-up, the weights are only mapped.
_FRUGAL_OPTIONS = "--offline --no-warmup --no-repack --device none --fit off --parallel 1".split()


@contextlib.contextmanager
def llama_server(
    llama_cpp: LlamaCpp,
    path: Path,
    *options: str | Path,
    context: int = 256,
    threads: int = 1,
    settings: Mapping[str, str] | None = None,
) -> Iterator[httpx.Client]:
    """Starts llama-server on the GGUF file `path`, and yields a client of it.

    It listens on a Unix socket that no other user can open. Raises CheckFailed if it does not
    start.

    Args:
        options: Further words of the command, such as `--embeddings`, or `--mmproj` and a file.
        context: The most tokens that a request may compute. Tokenizing and templates have no limit.
        settings: Further environment variables.
    """
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_")}
    environment |= settings or {}
    sizes = ("--ctx-size", str(context), "--threads", str(threads))
    # A socket's path has at most about 100 bytes.
    parent = None if len(tempfile.gettempdirb()) < 64 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="weightship-", dir=parent) as folder:
        address = f"{folder}/llama.sock"
        command: list[str | Path] = [llama_cpp.server, "--model", path, "--host", address]
        command += [*_FRUGAL_OPTIONS, *sizes, *options]
        with (
            httpx.Client(
                transport=httpx.HTTPTransport(uds=address),
                base_url="http://localhost",
                timeout=_START_SECONDS,
                trust_env=False,
            ) as client,
            running_server(command, environment, client, "/health"),
        ):
            yield client


@contextlib.contextmanager
def ollama_server(
    program: Path, modelfile: Path, scratch: Path | None = None
) -> Iterator[httpx.Client]:
    """Starts Ollama on 127.0.0.1, creates `OLLAMA_MODEL` from `modelfile`, and yields a client.

    Ollama copies the files that the Modelfile names into a temporary folder under `scratch`, by
    default the system's. Raises CheckFailed if Ollama does not start, or refuses the Modelfile.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with (
        tempfile.TemporaryDirectory(
            prefix="weightship-", dir=scratch, ignore_cleanup_errors=True
        ) as home,
        httpx.Client(
            base_url=f"http://{address}", timeout=_START_SECONDS, trust_env=False
        ) as client,
    ):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("OLLAMA_")}
        environment |= {
            "HOME": home,
            "TMPDIR": home,
            "OLLAMA_HOST": address,
            "OLLAMA_NO_CLOUD": "1",
        }
        create = (program, "create", OLLAMA_MODEL, "--file", modelfile)
        with running_server([program, "serve"], environment, client, "/api/version"):
            with start_program(create, env=environment) as child:
                if child.wait():
                    reason = child.output().rpartition("Error:")[2].strip()
                    raise CheckFailed(f"`ollama create` refuses the Modelfile: {reason[:300]}")
            yield client


@contextlib.contextmanager
def running_server(
    command: Sequence[str | Path], environment: Mapping[str, str], client: httpx.Client, ready: str
) -> Iterator[None]:
    """Runs `command`, which starts llama-server or Ollama, until the `with` block ends.

    The block starts once `client` gets a successful answer for the URL path `ready`. If the server
    exits or times out first, raises CheckFailed with the errors in its log.
    """
    with start_program(command, env=environment) as server:
        if not server.wait_until(lambda: _is_answering(client, ready), _START_SECONDS):
            # Both programs log the cause first, and then its consequences.
            errors = [line for line in server.output().splitlines() if "error" in line.lower()]
            quoted = errors[:3] or server.tail(3)
            raise CheckFailed("\n".join([f"{Path(command[0]).name} did not start:", *quoted]))
        yield


def _is_answering(client: httpx.Client, path: str) -> bool:
    """Tells whether a GET of the URL path succeeds."""
    try:
        return client.get(path).is_success
    except httpx.TransportError:
        return False
