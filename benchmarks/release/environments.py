"""The other tools' virtual environments, and a record of what a call of the benchmark ran on."""

import os
import platform
import re
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

import psutil

from weightship.targets.gguf.installation import find_llama_cpp

MERGERS = ("unsloth-zoo==2026.10.9", "axolotl==0.19.0")
LLM_COMPRESSOR = "llmcompressor==0.15.0"
SHARED_LIBRARIES = ("torch", "transformers", "peft", "safetensors", "tokenizers")


def python_of(environment: str | None, root: Path) -> Path:
    """Returns the Python of a stage's environment, which is built under `root` unless it is there.

    "peers" has the mergers, with our versions of what both sides use. "llm-compressor" is apart,
    since it wants an older transformers.
    """
    if environment is None:
        return Path(sys.executable)
    installs = {
        # The mergers' own requirements are a GPU training stack, which they do not use.
        "peers": [_pins(*SHARED_LIBRARIES), ["--no-deps", *MERGERS]],
        "llm-compressor": [[LLM_COMPRESSOR, *_pins("torch")]],
    }[environment]
    python, record = root / environment / "bin/python", root / environment / "installed.txt"
    wanted = " ".join(word for install in installs for word in install)
    if not record.exists() or record.read_text() != wanted:
        print(f"Building the {environment} environment", file=sys.stderr)
        venv.create(record.parent, clear=True, with_pip=True)
        for install in installs:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *install], check=True)
        record.write_text(wanted)
    return python


def versions() -> list[str]:
    """Lists the libraries on both sides, and the folder of the llama.cpp that both sides run."""
    found = [*_pins(*SHARED_LIBRARIES, "mlx-lm"), LLM_COMPRESSOR, *MERGERS]
    llama_cpp = find_llama_cpp()
    return [*found, llama_cpp.header.parents[1].name] if llama_cpp else found


def machine() -> str:
    """Describes the processor and the memory.

    A virtual machine may leave the model out of the name, so Linux's numbers are given too.
    """
    processor, info = platform.processor(), Path("/proc/cpuinfo")
    if info.exists():
        facts = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text(), re.MULTILINE))
        numbers = f"family {facts.get('cpu family')}, model {facts.get('model')}"
        processor = f"{facts.get('model name')} ({numbers})"
    return f"{os.cpu_count()} cores of {processor}, {psutil.virtual_memory().total / 2**30:.0f} GiB"


def _pins(*names: str) -> list[str]:
    """Returns a requirement for our own version of each library, without a suffix like +cpu."""
    return [f"{name}=={version(name).partition('+')[0]}" for name in names]
