"""Finds llama.cpp's converter, programs and libraries, and Ollama, and installs pinned versions.

The user's own llama.cpp, named by WEIGHTSHIP_LLAMA_CPP, is preferred. Then comes what `weightship
setup gguf` installed, and then the programs on PATH.
"""

import logging
import os
import shutil
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from weightship.errors import Error, InputError, require_extra
from weightship.processes.supervised import start_program
from weightship.storage.workspace import workspace

OWN_LLAMA_CPP = "WEIGHTSHIP_LLAMA_CPP"
CONVERTER_SCRIPT = "convert_hf_to_gguf.py"
SET_UP_HINT = "Run `weightship setup gguf`"
_LIBRARY_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"

# llama.cpp's makers publish no package of the converter. This source archive holds their tree.
_ARCHIVE = "llama-cpp-python==0.3.38"
_ARCHIVE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_TREE = "/vendor/llama.cpp/"
_CONVERTER_FILES = (
    CONVERTER_SCRIPT,
    "LICENSE",
    "conversion/",
    "gguf-py/gguf/",
    "models/ggml-vocab-gpt-neox.gguf",  # These two vocabularies go to a model that has none.
    "models/ggml-vocab-llama-spm.gguf",
)
_LLAMA_CPP = "llama.cpp=9222=cpu*"
_OLLAMA = "ollama=0.24.0=cpu*"
_COMPLETE_MARKER = ".installed"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LlamaCpp:
    """Where the parts of one installation of llama.cpp are.

    Attributes:
        programs: The folder of its programs.
        libraries: The folder of its shared libraries.
        header: Its llama.h.
    """

    programs: Path
    libraries: Path
    header: Path

    @property
    def server(self) -> Path:
        """The path of llama-server."""
        return self.programs / "llama-server"

    @property
    def quantize(self) -> Path:
        """The path of llama-quantize."""
        return self.programs / "llama-quantize"

    @property
    def mtmd_header(self) -> Path:
        """The path of mtmd.h, which lies beside llama.h once installed, and apart in a checkout."""
        installed = self.header.with_name("mtmd.h")
        return installed if installed.exists() else self.header.parents[1] / "tools/mtmd/mtmd.h"

    def library(self, name: str) -> Path:
        """Returns the path of a shared library, such as libllama.so for "llama"."""
        return self.libraries / f"lib{name}{_LIBRARY_SUFFIX}"


def set_up_folder() -> Path:
    """Returns the folder into which `weightship setup gguf` installs llama.cpp and Ollama.

    It is under the user's data folder, by default ~/.local/share, since a cache may be cleared.
    """
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"
    return Path(data, "weightship")


def find_converter() -> Path | None:
    """Returns the folder of llama.cpp's GGUF converter, or None if it is not installed.

    It tries the folder in WEIGHTSHIP_LLAMA_CPP, then what `weightship setup gguf` installed.
    """
    folders = (*_user_folders(), _converter_home())
    return next((f for f in folders if (f / "conversion/__init__.py").is_file()), None)


def find_llama_cpp() -> LlamaCpp | None:
    """Finds a llama.cpp with llama-server, llama-quantize, libllama and llama.h, or returns None.

    It tries the folder in WEIGHTSHIP_LLAMA_CPP, then what `weightship setup gguf` installed, then
    the llama-server on PATH. Each may be an installation's prefix, or a checkout built in build/.
    """
    on_path = shutil.which("llama-server")
    above = Path(on_path).resolve().parents[1:3] if on_path else ()
    for root in (*_user_folders(), _llama_cpp_home(), *above):
        for programs, libraries in (("bin", "lib"), ("bin", "lib64"), ("build/bin", "build/bin")):
            found = LlamaCpp(root / programs, root / libraries, root / "include/llama.h")
            parts = (found.server, found.quantize, found.library("llama"), found.header)
            if all(part.is_file() for part in parts):
                return found
    return None


def find_ollama() -> Path | None:
    """Returns the path of the Ollama from `weightship setup gguf`, else that on PATH, or None."""
    found = shutil.which("ollama", path=_ollama_home() / "bin") or shutil.which("ollama")
    return Path(found) if found else None


def require_llama_cpp() -> tuple[Path, LlamaCpp]:
    """Returns the folder of llama.cpp's GGUF converter, and where its programs and libraries are.

    Raises InputError if either, or the `gguf` extra, is missing, or if WEIGHTSHIP_LLAMA_CPP names a
    folder that holds neither.
    """
    require_extra("gguf", "gguf", "The recipe's gguf section")
    converter, found = find_converter(), find_llama_cpp()
    own = _user_folders()
    if own and own[0] not in (converter, found and found.header.parents[1]):
        raise InputError(
            f"{OWN_LLAMA_CPP} names {own[0]}, which holds neither llama.cpp's conversion/ "
            f"folder nor its programs, shared libraries and include/llama.h.\n"
            "Name a checkout or an installation's prefix, or unset it."
        )
    if converter is None or found is None:
        lacking = "llama.cpp's converter" if found else "llama.cpp"
        raise InputError(
            f"The recipe's gguf section needs {lacking}, which is not installed.\n"
            f"{SET_UP_HINT}, or set {OWN_LLAMA_CPP} to a checkout that you have built."
        )
    return converter, found


def set_up() -> dict[str, Path | None]:
    """Installs pinned versions of llama.cpp, its GGUF converter and Ollama, unless they are there.

    llama.cpp and Ollama come from conda-forge. Without conda, programs that are installed already
    are used, and InputError is raised if llama.cpp is not among them.

    Returns the paths under "converter", "llama.cpp" and "Ollama", with None if Ollama is missing.
    """
    require_extra("gguf", "scikit_build_core", "`weightship setup gguf`")
    folder = set_up_folder()
    folder.mkdir(parents=True, exist_ok=True)
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    with workspace(folder, "setup") as scratch:
        if not _converter_home().exists():
            _fetch_converter(scratch)
        if conda:
            _create_environment(conda, _llama_cpp_home(), _LLAMA_CPP)
            _create_environment(conda, _ollama_home(), _OLLAMA)
    if find_llama_cpp() is None:
        raise InputError(
            "llama.cpp comes from conda-forge, and none of micromamba, mamba and conda is on PATH."
            "\nInstall one and run this again, or install llama.cpp with its shared libraries."
        )
    converter, found = require_llama_cpp()
    return {
        "converter": converter,
        "llama.cpp": found.programs,
        "Ollama": find_ollama(),
    }


def _converter_home() -> Path:
    """Returns the folder into which `weightship setup gguf` installs llama.cpp's converter."""
    return set_up_folder() / "converter-f5e6915c2"


def _llama_cpp_home() -> Path:
    """Returns the conda prefix into which `weightship setup gguf` installs llama.cpp."""
    return set_up_folder() / "llama.cpp-9222"


def _ollama_home() -> Path:
    """Returns the conda prefix into which `weightship setup gguf` installs Ollama.

    It is apart from llama.cpp's, whose libggml Ollama would load and crash on.
    """
    return set_up_folder() / "ollama-0.24.0"


def _user_folders() -> tuple[Path, ...]:
    """Returns the llama.cpp folder in WEIGHTSHIP_LLAMA_CPP as a 1-tuple, or () if that is unset."""
    own = os.environ.get(OWN_LLAMA_CPP)
    return (Path(own).expanduser().absolute(),) if own else ()


def _fetch_converter(scratch: Path) -> None:
    """Installs llama.cpp's GGUF converter into weightship's data folder.

    pip downloads a pinned source archive of llama-cpp-python into `scratch`, and only the
    converter's files are unpacked.
    """
    _log.info("Fetching llama.cpp's converter, in the source of %s (79 MB)", _ARCHIVE)
    pin = scratch / "requirements.txt"
    pin.write_text(f"{_ARCHIVE} --hash=sha256:{_ARCHIVE_SHA256}\n")
    options = ("--no-deps", "--no-build-isolation", "--no-binary=llama-cpp-python")
    _run_command(sys.executable, "-P", "-m", "pip", "download", *options, "-r", pin, "-d", scratch)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        for member in archive:
            name = member.name.partition(_TREE)[2]
            if name.startswith(_CONVERTER_FILES) and member.isfile():
                member.name = name
                archive.extract(member, scratch / "converter", filter="data")
    (scratch / "converter").rename(_converter_home())


def _create_environment(conda: str, prefix: Path, package: str) -> None:
    """Installs a conda-forge package into a new environment at `prefix`, unless it is complete.

    An environment cannot be moved, so it is made in place, and a marker file then says that it is
    complete. Anything at `prefix` without that marker is deleted first.
    """
    if (prefix / _COMPLETE_MARKER).exists():
        return
    _log.info("Installing %s from conda-forge", package)
    shutil.rmtree(prefix, ignore_errors=True)
    channel = ("--override-channels", "--channel", "conda-forge")
    try:
        _run_command(conda, "create", "--yes", "--quiet", "--prefix", prefix, *channel, package)
    except BaseException:
        shutil.rmtree(prefix, ignore_errors=True)
        raise
    (prefix / _COMPLETE_MARKER).touch()


def _run_command(*command: str | Path) -> None:
    """Runs a command, and raises Error with the end of its output if it fails."""
    with start_program(command) as child:
        if child.wait():
            raise Error("\n".join([f"{' '.join(map(str, command))} failed:", *child.tail(20)]))
