"""Releases with `onnx/`, and the code on its card, run as a user would."""

import contextlib
import re
import shutil
from unittest import mock

import tiny

from tests.support.forks import in_a_fork
from weightship.storage.folders import LocalFolder
from weightship.targets.model_folder import sync_and_read_back
from weightship.targets.onnx import builder, decoders, target
from weightship.targets.onnx.runtime import import_onnxruntime
from weightship.targets.target import Written

LONG = " ".join(f"word{number} of a long text," for number in range(60))


def _here(function, *arguments, without=(), meanwhile=None):
    """Only the first trace in a process is slow. The builder changes the environment."""
    is_builder = function in (decoders.build, builder.rehearse)
    return in_a_fork(function, *arguments) if is_builder else function(*arguments)


def release(checkpoint, output=None, **recipe):
    output = output or checkpoint.with_name(f"{checkpoint.name}-release")
    with mock.patch.object(target, "run_isolated", _here):
        return tiny.release(checkpoint, output, onnx=True, verify={"behaviour": False}, **recipe)


def release_with(checkpoint, exported, output, edit=lambda folder: None):
    """Releases the checkpoint with an exporter that writes the folder `exported`, edited."""

    def write(self, model, folder):
        edit(shutil.copytree(exported, folder))
        names = LocalFolder(folder).walk()
        return Written(sync_and_read_back(folder, names)[0], "planted")

    with mock.patch.object(target.OnnxTarget, "write", write):
        return release(checkpoint, output)


def checks(made):
    return {check.name: check for check in made.checks if check.output == "onnx"}


def run_card(folder, **names):
    """Runs all of the card's code in the folder, and returns its variables."""
    import_onnxruntime()
    code = re.search(r"(?ms)^(`+)python\n(.*?)^\1$", (folder / "README.md").read_text())[2]
    with contextlib.chdir(folder):
        exec(code, names)
    return names


def edit_card(old, new):
    def edit(folder):
        card = (folder / "README.md").read_text()
        assert old in card
        (folder / "README.md").write_text(card.replace(old, new))

    return edit


def editing(name, **changes):
    return lambda folder: tiny.edit_json(folder / name, **changes)
