"""Installs the checkout as a user's pip would, but offline and without its dependencies."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def install_into(target):
    """From a copy, which leaves no build files in the checkout, and is gone afterwards."""
    with tempfile.TemporaryDirectory() as source:
        built = shutil.ignore_patterns("*.egg-info")
        shutil.copytree(ROOT / "src", Path(source, "src"), ignore=built)
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, source)
        options = ["-q", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
        command = [sys.executable, "-m", "pip", "install", *options, "--target", target, source]
        subprocess.run(command, check=True)
