"""Finds llama.cpp's converter, programs and libraries, and Ollama.

The user's own llama.cpp, named by WEIGHTSHIP_LLAMA_CPP, is preferred. Then comes what `weightship
setup gguf` installed, and then the programs on PATH.
"""

import os
import platform
import re
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from weightship.errors import InputError, require_extra
from weightship.storage.text import digest_of

OWN_LLAMA_CPP = "WEIGHTSHIP_LLAMA_CPP"
CONVERTER_SCRIPT = "convert_hf_to_gguf.py"
SET_UP_HINT = "Run `weightship setup gguf`"
UPGRADE_HINT = f"Remove gguf from the recipe, or set {OWN_LLAMA_CPP} to a newer llama.cpp."
_LIBRARY_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
_COMMIT = "f5e6915c2"
# Linux's names for them, on x86 and on Arm. Its other flags change with the kernel and microcode.
_INSTRUCTION_SETS = re.compile(r"\b(?:avx|amx|fma|f16c|bmi|sse|gfni|asimd|sve|sme2|i8mm|bf16)\w*")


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
    folders = (*_user_folders(), converter_home())
    return next((f for f in folders if (f / "conversion/__init__.py").is_file()), None)


def find_llama_cpp() -> LlamaCpp | None:
    """Finds a llama.cpp with llama-server, llama-quantize, libllama and llama.h, or returns None.

    It tries the folder in WEIGHTSHIP_LLAMA_CPP, then what `weightship setup gguf` installed, then
    the llama-server on PATH. Each may be an installation's prefix, or a checkout built in build/.
    """
    on_path = shutil.which("llama-server")
    above = Path(on_path).resolve().parents[1:3] if on_path else ()
    built = (llama_cpp_home(portable=False), llama_cpp_home(portable=True))
    return _first_llama_cpp((*_user_folders(), *built, *above))


def own_llama_cpp() -> LlamaCpp | None:
    """Returns the programs and libraries in WEIGHTSHIP_LLAMA_CPP, or None if it holds none."""
    return _first_llama_cpp(_user_folders())


def find_ollama() -> Path | None:
    """Returns the path of the Ollama from `weightship setup gguf`, else that on PATH, or None."""
    found = shutil.which("ollama", path=ollama_home() / "bin") or shutil.which("ollama")
    return Path(found) if found else None


def require_llama_cpp() -> tuple[Path, LlamaCpp]:
    """Returns the folder of llama.cpp's GGUF converter, and where its programs and libraries are.

    Raises InputError if either, or the `gguf` extra, is missing, or if WEIGHTSHIP_LLAMA_CPP names a
    folder that holds neither.
    """
    require_extra("gguf", "gguf", "The recipe's gguf section")
    require_own_folder_of_use()
    converter, found = find_converter(), find_llama_cpp()
    if converter is None or found is None:
        lacking = "llama.cpp's converter" if found else "llama.cpp"
        raise InputError(
            f"The recipe's gguf section needs {lacking}, which is not installed for this "
            "processor.\n"
            f"{SET_UP_HINT}, or set {OWN_LLAMA_CPP} to a checkout that you have built."
        )
    return converter, found


def require_own_folder_of_use() -> None:
    """Raises InputError if WEIGHTSHIP_LLAMA_CPP names a folder with no part of llama.cpp."""
    own = _user_folders()
    if own and own[0] != find_converter() and not own_llama_cpp():
        raise InputError(
            f"{OWN_LLAMA_CPP} names {own[0]}, which holds neither llama.cpp's conversion/ "
            f"folder nor its programs, shared libraries and include/llama.h.\n"
            "Name a checkout or an installation's prefix, or unset it."
        )


def converter_home() -> Path:
    """Returns the folder into which `weightship setup gguf` installs llama.cpp's converter."""
    return set_up_folder() / f"converter-{_COMMIT}"


def llama_cpp_home(*, portable: bool) -> Path:
    """Returns the folder into which `weightship setup gguf` installs its build of llama.cpp.

    Machines may share a home folder, and a build for one processor crashes on another. So a build
    that is not `portable` has a digest of the processor's instruction sets in its name.
    """
    cpuinfo = Path("/proc/cpuinfo")
    sets = sorted({*_INSTRUCTION_SETS.findall(cpuinfo.read_text() if cpuinfo.exists() else "")})
    processor = "portable" if portable else digest_of(sets)[:8]
    return set_up_folder() / f"llama.cpp-{_COMMIT}-{platform.machine()}-{processor}"


def ollama_home() -> Path:
    """Returns the conda prefix into which `weightship setup gguf` installs Ollama."""
    return set_up_folder() / "ollama-0.24.0"


def _user_folders() -> tuple[Path, ...]:
    """Returns the llama.cpp folder in WEIGHTSHIP_LLAMA_CPP as a 1-tuple, or () if that is unset."""
    own = os.environ.get(OWN_LLAMA_CPP)
    return (Path(own).expanduser().absolute(),) if own else ()


def _first_llama_cpp(roots: Iterable[Path]) -> LlamaCpp | None:
    """Returns the first whole llama.cpp in `roots`, each a prefix or a checkout built in build/."""
    for root in roots:
        for programs, libraries in (("bin", "lib"), ("bin", "lib64"), ("build/bin", "build/bin")):
            found = LlamaCpp(root / programs, root / libraries, root / "include/llama.h")
            parts = (found.server, found.quantize, found.library("llama"), found.header)
            if all(part.is_file() for part in parts):
                return found
    return None
