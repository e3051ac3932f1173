import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def saves(tmp_path, monkeypatch):
    """What real trainers wrote, as the working folder. write_saves.py has the cases."""
    with tarfile.open(Path(__file__).with_name("saves.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path
