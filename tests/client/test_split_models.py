"""The witness leaves alone a training whose forward pass needs every rank."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "PYTHONPATH": os.pathsep.join(sys.path),
    "WORLD_SIZE": "2",
    "DS_ACCELERATOR": "cpu",
    "TORCHDYNAMO_DISABLE": "1",
}


def python_for(kind):
    """DeepSpeed has an environment of its own, since transformers acts on its mere presence."""
    if not kind.startswith("deepspeed"):
        return sys.executable
    found = os.environ.get("DEEPSPEED_PYTHON")
    return found or pytest.skip("missing program: a Python with DeepSpeed, in DEEPSPEED_PYTHON")


def train(folder, kind):
    """Returns each rank's losses, and what the ranks have logged."""
    folder.mkdir()
    command = [
        python_for(kind),
        Path(__file__).with_name("split_ranks.py"),
        folder,
        kind,
        folder.name,
    ]
    with (folder / "log").open("w") as log:
        environments = [os.environ | SETTINGS | {"RANK": n, "LOCAL_RANK": n} for n in "01"]
        ranks = [subprocess.Popen(command, env=each, stderr=log) for each in environments]
        try:
            assert [rank.wait(300) for rank in ranks] == [0, 0], (folder / "log").read_text()
        finally:
            for rank in ranks:
                rank.kill()
    return [(folder / f"losses-{n}.json").read_text() for n in "01"], (folder / "log").read_text()


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("all_reduce", "needs the other ranks"),
        ("functional", "needs the other ranks"),
        ("deepspeed-autotp", "tensor parallelism"),
        ("deepspeed-ulysses", "needs the other ranks"),
        ("deepspeed-ulysses-off-in-eval", None),
        ("deepspeed-zero", None),
    ],
)
def test_training_goes_on_as_without_a_witness(kind, reason, tmp_path):
    losses, log = train(tmp_path / "witnessed", kind)
    assert losses == train(tmp_path / "plain", kind)[0]
    assert (tmp_path / "witnessed/witness.safetensors").exists() == (reason is None), log
    assert reason is None or reason in log
