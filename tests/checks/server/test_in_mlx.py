"""`verify --server` against mlx_lm.server, started by the printed command."""

import os
import shlex
import sys
from pathlib import Path

import httpx
import pytest
import tiny

from tests.targets.gguf import kit
from weightship.targets.gguf.servers import running_server

pytestmark = pytest.mark.slow
pytest.importorskip("mlx")


def test_a_server_passes_until_latest_moves_on_without_it(tmp_path):
    base = kit.save_model(tmp_path / "base")
    live = {"name": "chat", "output": tmp_path / "live/{id}", "latest": tmp_path / "live/latest"}
    for seed in range(2):
        tiny.save_adapter(tmp_path / f"adapter-{seed}", base, size=0.03, seed=seed)
    first = tiny.release(tmp_path / "adapter-0", **live, mlx={"bits": 4})
    (note,) = (each for each in first.notes if "mlx_lm.server" in each)
    program, *words = shlex.split(note.split("`")[1])
    url = f"http://127.0.0.1:{(port := kit.free_port())}"
    command = [Path(sys.executable).with_name(program), *words, "--port", str(port)]
    with (
        httpx.Client(base_url=url, trust_env=False) as client,
        running_server(command, os.environ, client, "/health"),
    ):
        status, findings = kit.verify(live["latest"], url)
        assert (status, findings["answers"], findings["is not its base"]) == (0, *["passed"] * 2)
        tiny.release(tmp_path / "adapter-1", **live, mlx={"bits": 4})
        status, findings = kit.verify(live["latest"], url)
        assert (status, findings[f"is not the release before, {first.id}"]) == (1, "failed")
