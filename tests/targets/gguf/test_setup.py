"""`weightship setup gguf`, with CMake building a few lines of C in llama.cpp's place."""

import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

import weightship
from weightship.cli import commands
from weightship.targets.gguf import installation, setting_up

PROJECT = """
cmake_minimum_required(VERSION 3.14)
project(llama C)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
add_library(llama llama.c)
target_compile_definitions(llama PRIVATE NATIVE="${GGML_NATIVE}")
foreach(program llama-server llama-quantize)
  add_executable(${program} main.c)
  target_link_libraries(${program} llama)
endforeach()
"""
SOURCES = {
    "CMakeLists.txt": PROJECT,
    "llama.c": "const char *native(void) { return NATIVE; }",
    "main.c": "#include <stdio.h>\nconst char *native(void);\nint main(void) { puts(native()); }",
}
EMPTY_FILES = (
    "LICENSE convert_hf_to_gguf.py conversion/__init__.py gguf-py/gguf/__init__.py "
    "models/ggml-vocab-gpt-neox.gguf models/ggml-vocab-llama-spm.gguf include/llama.h "
    "tools/mtmd/mtmd.h"
).split()


@pytest.fixture
def fetched(monkeypatch, tmp_path):
    """A new home folder on a machine without conda. The list grows with each download."""
    downloads, which = [], shutil.which

    def fetch(scratch):
        downloads.append(scratch / "llama.cpp")
        for name, text in (dict.fromkeys(EMPTY_FILES, "") | SOURCES).items():
            (downloads[-1] / name).parent.mkdir(parents=True, exist_ok=True)
            (downloads[-1] / name).write_text(text)
        return downloads[-1]

    def tools_only(name, **options):
        return which(name, **options) if name in setting_up._BUILD_TOOLS else None

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.delenv(installation.OWN_LLAMA_CPP, raising=False)
    monkeypatch.setattr(setting_up, "_fetch_source", fetch)
    monkeypatch.setattr(shutil, "which", tools_only)
    return downloads


@pytest.fixture
def compiler():
    if not all(map(shutil.which, setting_up._BUILD_TOOLS)):
        pytest.skip("missing program: cmake, make or a compiler")


def set_up(*options):
    result = CliRunner().invoke(commands, ["setup", "gguf", *options], catch_exceptions=False)
    return dict(line.split(": ") for line in result.stdout.splitlines())


def native_option():
    return subprocess.check_output([installation.find_llama_cpp().server], text=True).strip()


@pytest.mark.usefixtures("compiler")
def test_the_programs_run_where_they_are_installed_and_are_built_once(fetched):
    parts = set_up()
    assert native_option() == "ON" and not fetched[0].exists()
    assert Path(parts["llama.cpp"]) == installation.find_llama_cpp().programs
    assert parts["Ollama"] == "not installed"
    assert set_up() == parts and len(fetched) == 1


@pytest.mark.usefixtures("compiler")
def test_only_a_portable_build_is_used_on_another_processor(fetched, monkeypatch):
    set_up("--portable")
    set_up()
    assert native_option() == "ON"
    monkeypatch.setattr(installation, "digest_of", lambda sets: "another processor")
    assert native_option() == "OFF"


@pytest.mark.usefixtures("compiler")
def test_a_failed_build_is_quoted_and_leaves_nothing_to_find(fetched, monkeypatch):
    monkeypatch.setitem(SOURCES, "llama.c", "#error no such instruction")
    with pytest.raises(weightship.Error, match="no such instruction"):
        setting_up.set_up()
    assert installation.find_llama_cpp() is None


def test_ones_own_llama_cpp_is_not_built_again(fetched, monkeypatch, tmp_path):
    own = installation.LlamaCpp(*(tmp_path / "own" / n for n in ("bin", "lib", "include/llama.h")))
    for part in (own.server, own.quantize, own.library("llama"), own.header):
        part.parent.mkdir(parents=True, exist_ok=True)
        part.touch()
    monkeypatch.setenv(installation.OWN_LLAMA_CPP, str(tmp_path / "own"))
    parts = setting_up.set_up()
    assert (parts["converter"], parts["llama.cpp"]) == (installation.converter_home(), own.programs)
    assert not installation.llama_cpp_home(portable=False).exists()


def test_a_machine_with_neither_a_compiler_nor_conda_is_told_so(fetched, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name, **_: None)
    with pytest.raises(weightship.InputError, match=r"takes cmake, make, cc, c\+\+, or else micro"):
        setting_up.set_up()


@pytest.mark.usefixtures("compiler")
def test_a_build_that_no_longer_starts_is_built_again(fetched):
    set_up()
    installation.find_llama_cpp().library("llama").write_text("damaged")
    set_up()
    assert native_option() == "ON"


def test_a_mistyped_folder_of_ones_own_is_refused_before_any_download(fetched, monkeypatch):
    monkeypatch.setenv(installation.OWN_LLAMA_CPP, "/no/such/folder")
    with pytest.raises(weightship.InputError, match="holds neither"):
        setting_up.set_up()
    assert not fetched
