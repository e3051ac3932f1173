import sys
from pathlib import Path

# The drivers are the top-level `stress` package, which is not installed.
sys.path.append(str(Path(__file__).parents[2]))
