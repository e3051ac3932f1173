"""Scores from the user's own program, such as lm-evaluation-harness."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from weightship.errors import CheckFailed, InputError, listed
from weightship.evaluation.variables import Variables, quotable
from weightship.processes.supervised import Child, start_program
from weightship.recipe.evaluation import MODEL_PLACEHOLDER, OUTPUT_PLACEHOLDER, Evaluate
from weightship.release.evaluation import MAX_FIGURE, Direction
from weightship.release.scores import Score, Scorecard
from weightship.storage.files import File, LocalFile
from weightship.storage.text import parse_json, read_text

MAX_SCORES_BYTES = 64 << 20
MAX_NAMED_FILES = 20_000
_STDERR_LINES = 8
_MAX_VALUE_CHARACTERS = 2000


def check_program(settings: Evaluate, folder: str) -> None:
    program = settings.command[0]
    if not shutil.which(Path(folder, program) if "/" in program else program):
        raise InputError(
            f"evaluate.command starts with {program}, which is no program here.\n"
            "Install it, or give its path from the recipe's folder."
        )


def named_files(settings: Evaluate, folder: str) -> Iterator[File]:
    """The script and the data, as far as the command's words name them, alone or after a `=`."""
    names = dict.fromkeys(part for word in settings.command for part in re.split("[=,]", word))
    for name in names:
        path = os.path.realpath(Path(folder, name))
        # The recipe's own folder, or one above it, holds the checkpoints and releases too.
        if Path(folder).resolve().is_relative_to(path):
            continue
        inside = sorted(
            os.path.join(parent, file)  # noqa: PTH118
            for parent, _, files in os.walk(path)
            for file in files
            if "__pycache__" not in parent
        )
        if len(inside) > MAX_NAMED_FILES:
            raise InputError(
                f"evaluate.command names {path}, which has more than {MAX_NAMED_FILES:,} files to "
                "watch for changes.\nName a smaller folder, or name it inside your script."
            )
        yield from (LocalFile(Path(each)) for each in filter(os.path.isfile, [path, *inside]))


def score_by_command(
    settings: Evaluate, folder: str, model: Path, label: str, variables: Variables
) -> Scorecard:
    """Runs the command in the recipe's folder, with no shell. No error quotes `variables`."""
    with tempfile.TemporaryDirectory(prefix="weightship-") as scratch:
        # A name of our own: the real path may hold a checkpoint's, which a run's parameter chose.
        link, output, printed = (Path(scratch, name) for name in ("model", "output", "printed"))
        link.symlink_to(model)
        output.mkdir()
        words = [
            word.replace(MODEL_PLACEHOLDER, str(link)).replace(OUTPUT_PLACEHOLDER, str(output))
            for word in settings.command
        ]
        with printed.open("wb") as stream, _start(words, folder, stream) as child:
            status = child.wait(settings.timeout)
            tail = listed(child.tail(_STDERR_LINES, lambda text: quotable(text, variables)))
        if status is None:
            raise CheckFailed(
                f"evaluate.command was stopped after {settings.timeout:,g} seconds on {label}."
                f"{tail}\nIf it needs longer, raise evaluate.timeout."
            )
        if status:
            raise CheckFailed(f"evaluate.command ended with status {status} on {label}.{tail}")
        try:
            writes = any(OUTPUT_PLACEHOLDER in word for word in settings.command)
            figures = _written(output) if writes else _printed(LocalFile(printed))
        except InputError as error:
            reason = quotable(str(error), variables)
            raise CheckFailed(f"evaluate.command gave no scores for {label}. {reason}") from None
    found = dict(_flattened(figures))
    return Scorecard(
        scores={
            name: _score(found, name, way, label, variables)
            for name, way in settings.metrics.items()
        }
    )


def _start(words: list[str], folder: str, stdout: IO[bytes]) -> Child:
    try:
        return start_program(words, cwd=folder, stdout=stdout)
    except OSError as error:
        raise InputError(f"Cannot start evaluate.command: {error.strerror}.") from None


def _written(output: Path) -> Any:
    files = sorted(output.rglob("*.json"))
    if len(files) != 1:
        raise InputError(f"It wrote {len(files)} .json files into {OUTPUT_PLACEHOLDER}, not one.")
    return parse_json(read_text(LocalFile(files[0]), MAX_SCORES_BYTES), files[0].name)


def _printed(file: File) -> Any:
    """The last object, which starts a line. A program may log before it."""
    text = read_text(file, MAX_SCORES_BYTES)
    starts = [found.start() for found in re.finditer(r"^\{", text, re.MULTILINE)]
    return parse_json(text[starts[-1] if starts else 0 :], "What it printed")


def _flattened(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flattened(inner, f"{name}.{key}" if name else key)
    else:
        yield _short(name), value


def _short(name: str) -> str:
    """lm-evaluation-harness's `results.arc.acc,none` is `arc.acc`."""
    return name.removeprefix("results.").removesuffix(",none")


def _score(
    found: dict[str, Any], name: str, better: Direction, label: str, variables: Variables
) -> Score:
    short = _short(name)
    if short not in found:
        numbers = [quotable(key, variables) for key, value in found.items() if _is_finite(value)]
        raise CheckFailed(f"evaluate.command gave no {name} for {label}. It gave:{listed(numbers)}")
    value = found[short]
    values = value if isinstance(value, list) else [value]
    if not (values and all(map(_is_finite, values))):
        given = quotable(repr(value)[:_MAX_VALUE_CHARACTERS], variables)[:60]
        raise CheckFailed(
            f"evaluate.command gave {name} for {label} as {given}.\n"
            "It should be a finite number, or a list with one for each record."
        )
    metric, comma, variant = short.partition(",")
    error = found.get(f"{metric}_stderr{comma}{variant}")
    return Score(
        better=better,
        totals=tuple(map(float, values)),
        counts=(1,) * len(values),
        is_per_record=isinstance(value, list),
        standard_error=error if _is_finite(error) else None,
    )


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < MAX_FIGURE  # False for NaN too.
