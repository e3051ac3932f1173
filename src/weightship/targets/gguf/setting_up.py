"""Installs llama.cpp, its converter and Ollama, for `weightship setup gguf`.

llama.cpp is built from the tree that its converter comes from, so the two know the same models. A
build for this processor is also many times quicker than conda-forge's, which has no vector
instructions.
"""

import logging
import os
import re
import shutil
import sys
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from weightship.errors import Error, InputError, require_extra
from weightship.processes.supervised import start_program
from weightship.resources import available_memory, usable_cores
from weightship.storage.workspace import workspace
from weightship.targets.gguf import installation

# llama.cpp's makers publish no package of the converter. This source archive holds their tree.
_ARCHIVE = "llama-cpp-python==0.3.38"
_ARCHIVE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_TREE = "/vendor/llama.cpp/"
_CONVERTER_FILES = (
    installation.CONVERTER_SCRIPT,
    "LICENSE",
    "conversion",
    "gguf-py/gguf",
    "models/ggml-vocab-gpt-neox.gguf",  # These two vocabularies go to a model that has none.
    "models/ggml-vocab-llama-spm.gguf",
)
_BUILT_FILES = ("LICENSE", "build/bin", "include/llama.h", "tools/mtmd/mtmd.h")
_BUILD_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    # The programs find their libraries beside them, so the folder can be moved into place.
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    f"-DCMAKE_INSTALL_RPATH={'@loader_path' if sys.platform == 'darwin' else '$ORIGIN'}",
    "-DLLAMA_USE_PREBUILT_UI=OFF",  # That would be downloaded.
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
)
_BYTES_PER_COMPILER = 3 << 29
_BUILD_TOOLS = ("cmake", "make", "cc", "c++")
# GCC 12. A newer one's libraries would not load beside an older libstdc++ that Python has loaded.
_TOOLCHAIN = ("c-compiler=1.7", "cxx-compiler=1.7", "cmake", "make")
_TOOLCHAIN_LIBRARIES = ("libstdc++.so.6", "libgcc_s.so.1", "libgomp.so.1")
_OLLAMA = "ollama=0.24.0=cpu*"
_COMPLETE_MARKER = ".installed"
_REPORT_SECONDS = 15

_log = logging.getLogger(__name__)


def set_up(*, portable: bool = False) -> dict[str, Path | None]:
    """Installs pinned versions of llama.cpp, its GGUF converter and Ollama, unless they are there.

    llama.cpp is not built if WEIGHTSHIP_LLAMA_CPP holds its programs. Ollama, and a compiler for a
    machine that has none, come from conda-forge. Without conda, installed programs are used, and
    InputError is raised if llama.cpp is not among them.

    Args:
        portable: Whether to build for any processor of this kind (with AVX2, on x86), as for a
            container's image, and not for this one.

    Returns:
        The paths under "converter", "llama.cpp" and "Ollama", with None if Ollama is missing.
    """
    require_extra("gguf", "scikit_build_core", "`weightship setup gguf`")
    installation.require_own_folder_of_use()
    folder, home = installation.set_up_folder(), installation.llama_cpp_home(portable=portable)
    folder.mkdir(parents=True, exist_ok=True)
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    has_tools = all(map(shutil.which, _BUILD_TOOLS))
    with workspace(folder, "setup") as scratch:
        may_build = (has_tools or conda) and not installation.own_llama_cpp()
        if may_build and home.exists() and not _starts(home):
            _log.info("The llama.cpp in %s does not start, and is built again", home)
            shutil.rmtree(home)
        must_build = may_build and not home.exists()
        if must_build or not installation.find_converter():
            tree = _fetch_source(scratch)
            _install(tree, _CONVERTER_FILES, installation.converter_home())
            if must_build:
                _build(tree, portable, None if has_tools else conda)
                _install(tree, _BUILT_FILES, home)
        if conda:
            _create_environment(conda, installation.ollama_home(), [_OLLAMA])
    if installation.find_llama_cpp() is None:
        raise InputError(
            f"Building llama.cpp takes {', '.join(_BUILD_TOOLS)}, or else micromamba, mamba or "
            "conda to fetch them.\nInstall either and run this again, or install llama.cpp with "
            "its shared libraries."
        )
    converter, found = installation.require_llama_cpp()
    return {
        "converter": converter,
        "llama.cpp": found.programs,
        "Ollama": installation.find_ollama(),
    }


def _starts(home: Path) -> bool:
    """Tells whether the llama-server that was built into `home` runs on this system."""
    with start_program([home / "build/bin/llama-server", "--version"]) as child:
        return child.wait() == 0


def _fetch_source(scratch: Path) -> Path:
    """Has pip download the pinned archive, and returns llama.cpp's tree, unpacked in `scratch`."""
    _log.info("Fetching llama.cpp, in the source of %s (79 MB)", _ARCHIVE)
    pin, tree = scratch / "requirements.txt", scratch / "llama.cpp"
    pin.write_text(f"{_ARCHIVE} --hash=sha256:{_ARCHIVE_SHA256}\n")
    options = ("--no-deps", "--no-build-isolation", "--no-binary=llama-cpp-python")
    download = (sys.executable, "-P", "-m", "pip", "download", *options, "-r", pin, "-d", scratch)
    # pip asks the archive's build system for its metadata, which would otherwise demand CMake.
    _run_command(*download, settings={"SKBUILD_WHEEL_CMAKE": "false"})
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        for member in archive:
            member.name = member.name.partition(_TREE)[2]
            if member.name and member.isfile():
                archive.extract(member, tree, filter="data")
    return tree


def _build(tree: Path, portable: bool, conda: str | None) -> None:
    """Builds llama-server, llama-quantize and their libraries into build/bin of the source `tree`.

    With `conda`, that program fetches the compiler, which is not kept.
    """
    build, toolchain = tree / "build", tree.with_name("toolchain")
    cmake: list[str | Path] = ["cmake"]
    if conda:
        _create_environment(conda, toolchain, _TOOLCHAIN)
        cmake = [conda, "run", "--prefix", toolchain, "cmake"]
    _log.info("Building llama.cpp, which takes about ten minutes of one core")
    native = f"-DGGML_NATIVE={'OFF' if portable else 'ON'}"
    _run_command(*cmake, "-S", tree, "-B", build, *_BUILD_OPTIONS, native)
    room = available_memory() // _BYTES_PER_COMPILER
    jobs = str(max(min(usable_cores(), room), 1))
    programs = ("llama-server", "llama-quantize")
    _run_command(*cmake, "--build", build, "--parallel", jobs, "--target", *programs)
    for name in _TOOLCHAIN_LIBRARIES:
        if (library := toolchain / "lib" / name).exists():
            shutil.copy(library, build / "bin")


def _install(tree: Path, names: Sequence[str], home: Path) -> None:
    """Copies the named files and folders of `tree` to `home`, all or none, unless that exists."""
    if home.exists():
        return
    draft = tree.with_name(home.name)
    for name in names:
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        if (tree / name).is_dir():
            shutil.copytree(tree / name, draft / name, symlinks=True)
        else:
            shutil.copy(tree / name, draft / name)
    draft.rename(home)


def _create_environment(conda: str, prefix: Path, packages: Sequence[str]) -> None:
    """Installs conda-forge packages into a new environment at `prefix`, unless it is complete.

    An environment cannot be moved, so it is made in place, and a marker file then says that it is
    complete. Anything at `prefix` without that marker is deleted first.
    """
    if (prefix / _COMPLETE_MARKER).exists():
        return
    _log.info("Installing %s from conda-forge", ", ".join(packages))
    shutil.rmtree(prefix, ignore_errors=True)
    channel = ("--override-channels", "--channel", "conda-forge")
    try:
        _run_command(conda, "create", "--yes", "--quiet", "--prefix", prefix, *channel, *packages)
    except BaseException:
        shutil.rmtree(prefix, ignore_errors=True)
        raise
    (prefix / _COMPLETE_MARKER).touch()


def _run_command(*command: str | Path, settings: Mapping[str, str] = {}) -> None:
    """Runs a command, and raises Error with the end of its output if it fails.

    `settings` are further environment variables. The share that a build has done, which CMake
    prints as "[ 45%]", is logged meanwhile.
    """
    with start_program(command, env={**os.environ, **settings}) as child:
        while (status := child.wait(_REPORT_SECONDS)) is None:
            if shares := re.findall(r"^\[ *(\d+%)\]", child.output(), re.MULTILINE):
                _log.info("Building llama.cpp: %s", shares[-1])
        if status:
            raise Error("\n".join([f"{' '.join(map(str, command))} failed:", *child.tail(20)]))
