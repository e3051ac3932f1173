"""Stress drivers: `python -m stress.fuzz`, `stress.kills` and `stress.lifecycle`."""

import sys
from pathlib import Path

# The drivers build their files with the tests' builders.
sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
