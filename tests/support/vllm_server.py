"""Serves a folder with the real vLLM, which `make vllm` builds for the CPU.

    with vllm_server.serving(release, "--dtype", "float32") as url: ...
    with vllm_server.running("vllm serve releases/latest/fp8 --served-model-name chat") as url: ...

From a shell, `python tests/support/vllm_server.py serve FOLDER ...` serves until it is interrupted.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import pytest

_RECIPE = sorted((Path(__file__).parents[2] / ".ci" / "vllm").iterdir())
_DIGEST = hashlib.sha256(b"".join(file.read_bytes() for file in _RECIPE)).hexdigest()[:12]
_KEY = f"{_DIGEST}-{sys.implementation.cache_tag}-torch-{importlib.metadata.version('torch')}"
# conftest.py moves XDG_CACHE_HOME only once the tests run, which is after this import.
_BUILD = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "weightship-vllm", _KEY)

_ENVIRONMENT = {
    "PYTHONPATH": str(_BUILD / "packages"),
    "LD_PRELOAD": str(_BUILD / "libraries/lib/libstdc++.so.6"),  # oneDNN needs a newer one.
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CACHE_ROOT": str(_BUILD / "cache"),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    # Without these it reports its usage, and looks for its address by a route to the internet.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
# These fit the server to a small machine. A command's own options take their place.
_SMALL = {
    "--max-model-len": "2048",
    "--max-num-batched-tokens": "2048",
    "--max-num-seqs": "8",
    "--kv-cache-memory-bytes": "200000000",
    "--gpu-memory-utilization": "0.1",
    # As in a compiled model. The CPU kernel for RoPE is wrong for LFM2's queries.
    "--compilation-config": '{"custom_ops": ["none"]}',
}
_START_SECONDS = 600


class Refused(Exception):
    """vLLM ended before it served. The message is its log."""


def is_built():
    """Tells whether `make vllm` has been run."""
    return (_BUILD / "built").exists()


def require():
    """Skips the test unless vLLM is built."""
    if not is_built():
        pytest.skip("missing program: vLLM, which `make vllm` builds")


def serving(folder, *options, **settings):
    """Runs `vllm serve` on a folder, as `running` does."""
    return running(["vllm", "serve", folder, *options], **settings)


@contextlib.contextmanager
def running(command, *, environment=None, log=None):
    """Runs a `vllm serve` command, a line or a list of words, and yields its URL on loopback.

    Args:
        environment: More variables for the server.
        log: The file that gets the server's output.

    Raises:
        Refused: The server ended before it answered.
    """
    require()
    program, *words = shlex.split(command) if isinstance(command, str) else map(str, command)
    assert program == "vllm", command
    for option, value in (_SMALL | {"--port": _free_port()}).items():
        words += [] if option in words else [option, value]
    url = f"http://127.0.0.1:{words[words.index('--port') + 1]}"
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(log or f"{scratch}/log").absolute()
        log.touch()
        _tell(
            arguments=[*words, "--host", "127.0.0.1", "--enforce-eager"],
            environment={"VLLM_RPC_BASE_PATH": scratch} | (environment or {}),
            folder=str(Path.cwd()),
            log=str(log),
        )
        server = int(_forker().stdout.readline())
        try:
            _wait_for(url, server, log)
            yield url
        except Exception as error:
            if not isinstance(error, Refused):
                error.add_note(f"vLLM's log ends:\n{log.read_text()[-3000:]}")
            raise
        finally:
            _tell(stop=server)
            while psutil.pid_exists(server):
                time.sleep(0.02)


@functools.cache
def _forker():
    """Starts the process that forks the servers. It ends with this one."""
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("vllm_forks.py")],
        env=os.environ | _ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
        start_new_session=True,
    )  # fmt: skip


def _tell(**request):
    """Sends one request to the process that forks the servers."""
    print(json.dumps(request), file=_forker().stdin, flush=True)


def _free_port():
    """Returns a port that nothing listens on."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


def _wait_for(url, server, log):
    """Returns once the server is healthy, and raises Refused if it ends first."""
    deadline = time.monotonic() + _START_SECONDS
    with httpx.Client(trust_env=False) as client:
        while psutil.pid_exists(server):
            with contextlib.suppress(httpx.TransportError):
                if client.get(f"{url}/health").is_success:
                    return
            assert time.monotonic() < deadline, "vLLM did not start"
            time.sleep(0.1)
    raise Refused(log.read_text())


if __name__ == "__main__":
    with running(["vllm", *sys.argv[1:]]) as address:
        print(address, flush=True)
        signal.pause()
