import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def zero_saves(tmp_path_factory):
    """What DeepSpeed wrote; write_zero_checkpoints.py describes the cases."""
    root = tmp_path_factory.mktemp("zero")
    with tarfile.open(HERE / "zero_checkpoints.tar.xz") as archive:
        archive.extractall(root, filter="data")
    return root


@pytest.fixture(scope="session")
def fsdp_saves(tmp_path_factory):
    """What two real ranks write now; write_distributed_checkpoints.py has the cases."""
    root = tmp_path_factory.mktemp("fsdp")
    done = subprocess.run(
        [sys.executable, HERE / "write_distributed_checkpoints.py", root],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return root
