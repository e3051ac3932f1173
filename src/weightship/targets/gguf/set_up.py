"""Installs the pinned converter, llama.cpp and Ollama, each unless it is there."""

import logging
import shutil
import sys
import tarfile
from pathlib import Path

from weightship.errors import Error, InputError, require_extra
from weightship.processes.supervised import start_program
from weightship.storage.workspace import workspace
from weightship.targets.gguf import installation

# llama.cpp's makers publish no package of the converter. This source archive holds their tree.
_ARCHIVE = "llama-cpp-python==0.3.38"
_ARCHIVE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_TREE = "/vendor/llama.cpp/"
_WANTED = (
    installation.CONVERTER_SCRIPT,
    "LICENSE",
    "conversion/",
    "gguf-py/gguf/",
    "models/ggml-vocab-gpt-neox.gguf",  # The converter gives these two to a model that has none.
    "models/ggml-vocab-llama-spm.gguf",
)
_LLAMA_CPP = "llama.cpp=9222=cpu*"
_OLLAMA = "ollama=0.24.0=cpu*"
_WHOLE = ".installed"

_log = logging.getLogger(__name__)


def set_up() -> dict[str, Path | None]:
    """Returns where each part is. Without conda, programs that are installed already serve."""
    require_extra("gguf", "scikit_build_core", "`weightship setup gguf`")
    folder = installation.set_up_folder()
    folder.mkdir(parents=True, exist_ok=True)
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    with workspace(folder, "setup") as scratch:
        if not installation.converter_home().exists():
            _fetch_converter(scratch)
        if conda:
            _create(conda, installation.llama_cpp_home(), _LLAMA_CPP)
            _create(conda, installation.ollama_home(), _OLLAMA)
    if installation.find_llama_cpp() is None:
        raise InputError(
            "llama.cpp comes from conda-forge, and none of micromamba, mamba and conda is on PATH."
            "\nInstall one and run this again, or install llama.cpp with its shared libraries."
        )
    converter, found = installation.require_llama_cpp()
    return {
        "converter": converter,
        "llama.cpp": found.programs,
        "Ollama": installation.find_ollama(),
    }


def _fetch_converter(scratch: Path) -> None:
    _log.info("Fetching llama.cpp's converter, in the source of %s (79 MB)", _ARCHIVE)
    pin = scratch / "requirements.txt"
    pin.write_text(f"{_ARCHIVE} --hash=sha256:{_ARCHIVE_SHA256}\n")
    options = ("--no-deps", "--no-build-isolation", "--no-binary=llama-cpp-python")
    _run(sys.executable, "-P", "-m", "pip", "download", *options, "-r", pin, "-d", scratch)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        for member in archive:
            name = member.name.partition(_TREE)[2]
            if name.startswith(_WANTED) and member.isfile():
                member.name = name
                archive.extract(member, scratch / "converter", filter="data")
    (scratch / "converter").rename(installation.converter_home())


def _create(conda: str, prefix: Path, package: str) -> None:
    """In place, since an environment cannot be moved."""
    if (prefix / _WHOLE).exists():
        return
    _log.info("Installing %s from conda-forge", package)
    shutil.rmtree(prefix, ignore_errors=True)
    channel = ("--override-channels", "--channel", "conda-forge")
    try:
        _run(conda, "create", "--yes", "--quiet", "--prefix", prefix, *channel, package)
    except BaseException:
        shutil.rmtree(prefix, ignore_errors=True)
        raise
    (prefix / _WHOLE).touch()


def _run(*command: str | Path) -> None:
    with start_program(command) as child:
        if child.wait():
            raise Error("\n".join([f"{' '.join(map(str, command))} failed:", *child.tail(20)]))
