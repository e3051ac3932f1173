"""Runs cases one after another: a fork for each model, and a fork of that for each of its cases."""

import contextlib
import importlib
import itertools
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from benchmarks.sweep.bases import Inputs, NoModel, save_base
from benchmarks.sweep.formats import FORMATS
from benchmarks.sweep.judging import try_case
from benchmarks.sweep.results import Case, Outcome, Result
from tests.support.forks import Died, fork_workers, forked

Report = Callable[[Case, Result], None]

SECONDS_FOR_A_CASE = 300
_DETAIL_CHARACTERS = 500


def run_cases(cases: Sequence[Case], report: Report, log: Path) -> None:
    """Runs the cases, and reports each result as it comes. What they print goes to `log`."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    libraries = [name for case in cases for name in FORMATS[case.format].libraries]
    for name in (*forked(_modules_of_a_release), *libraries):
        with contextlib.suppress(ImportError):  # Some modules are made at run time.
            importlib.import_module(name)
    fork_workers()
    for _, group in itertools.groupby(cases, lambda case: case.name):
        _run_model(list(group), report, log)


def _modules_of_a_release() -> list[str]:
    """Runs one case, and returns the names of the modules that are loaded after it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        inputs = save_base("qwen3", folder / "base")
        try_case(Case("qwen3", "lora", "folder"), folder / "base", inputs, folder)
    return list(sys.modules)


def _run_model(cases: list[Case], report: Report, log: Path) -> None:
    """Builds one base, and runs its cases."""

    def work(folder: Path) -> None:
        """Builds the base in this fork, so that the cases find its modules loaded."""
        try:
            inputs = save_base(cases[0].name, folder / "base")
        except NoModel as error:
            raise Died(str(error)) from None
        (folder / "built").touch()
        for case in cases:
            report(case, _tidied(_run_case(case, folder, inputs, log), folder))

    with tempfile.TemporaryDirectory(prefix="sweep-") as folder:
        try:
            forked(work, Path(folder), seconds=SECONDS_FOR_A_CASE * (len(cases) + 1))
        except Died as error:
            if Path(folder, "built").exists():  # The sweep itself has failed.
                raise
            for case in cases:
                report(case, _tidied(Result(Outcome.NO_MODEL, str(error)), Path(folder)))


def _run_case(case: Case, folder: Path, inputs: Inputs, log: Path) -> Result:
    """Runs one case in a fork, within the limits of time and memory."""

    def work(own: Path) -> Result:
        """Runs the case with all output, that of native code too, sent to the log."""
        with log.open("a") as file:
            print("#", *case, file=file, flush=True)
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        return try_case(case, folder / "base", inputs, own)

    with tempfile.TemporaryDirectory(dir=folder) as own:
        try:
            return _tidied(forked(work, Path(own), seconds=SECONDS_FOR_A_CASE), Path(own))
        except Died as error:
            return Result(Outcome.CRASHED, str(error))


def _tidied(result: Result, folder: Path) -> Result:
    """Makes a result's detail one short line that names no temporary folder."""
    detail = " ".join(result.detail.replace(f"{folder}/", "").split())
    return replace(result, detail=detail[:_DETAIL_CHARACTERS])
