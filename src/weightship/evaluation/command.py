"""Takes a model's scores from `evaluate.command`: a program such as lm-evaluation-harness."""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from weightship.errors import CheckFailed, InputError, listed
from weightship.processes.supervised import Child, is_program, start_program
from weightship.recipe.publishing import MODEL_PLACEHOLDER, OUTPUT_PLACEHOLDER, Evaluate
from weightship.recipe.variables import Variables, make_quotable
from weightship.release.evaluation import MAX_FIGURE, Direction
from weightship.release.scores import Score, Scorecard
from weightship.storage.files import File, LocalFile
from weightship.storage.text import parse_json, read_text

MAX_SCORES_BYTES = 64 << 20
MAX_NAMED_FILES = 20_000
_STDERR_LINES = 8
_MAX_VALUE_CHARACTERS = 2000


def check_program(settings: Evaluate, folder: str) -> None:
    """Raises InputError unless the program that `evaluate.command` starts can be found.

    A bare name is looked for on PATH. A relative path starts at `folder`, the recipe's.
    """
    program = settings.command[0]
    if not is_program(program, folder):
        raise InputError(
            f"evaluate.command starts with {program}, which is no program here.\n"
            "Install it, or give its path from the recipe's folder."
        )


def named_files(settings: Evaluate, folder: str) -> Iterator[File]:
    """Yields the files that `evaluate.command` names, such as its script and its data.

    A name may be a whole argument, or a part of one between `=` and `,`. A folder stands for the
    files below it, except those in `__pycache__`. Names are relative to `folder`, the recipe's,
    which is itself skipped, as are its parents. Raises InputError if a folder has more than
    `MAX_NAMED_FILES` files.
    """
    names = dict.fromkeys(part for word in settings.command for part in re.split("[=,]", word))
    for name in names:
        path = os.path.realpath(Path(folder, name))
        # Skips the recipe's folder and those above it, which hold checkpoints and releases too.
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
    """Runs `evaluate.command` on one model, and returns the scores that `evaluate.metrics` names.

    No shell is used.

    Args:
        folder: The recipe's folder, in which the command runs.
        model: The model's local folder, which `{model}` in the command stands for.
        label: Names the model in errors.
        variables: The recipe's `${NAME}` variables, whose values no error may quote.

    Raises:
        CheckFailed: The command failed, ran out of time, or did not give every score.
        InputError: The command could not be started.
    """
    with tempfile.TemporaryDirectory(prefix="weightship-") as scratch:
        # The command gets a link, since the real path may hold text that a run's parameter chose.
        link, output, printed = (Path(scratch, name) for name in ("model", "output", "printed"))
        link.symlink_to(model)
        output.mkdir()
        words = [
            word.replace(MODEL_PLACEHOLDER, str(link)).replace(OUTPUT_PLACEHOLDER, str(output))
            for word in settings.command
        ]
        with printed.open("wb") as stream, _start_command(words, folder, stream) as child:
            status = child.wait(settings.timeout)
            tail = listed(child.tail(_STDERR_LINES, lambda text: make_quotable(text, variables)))
        if status is None:
            raise CheckFailed(
                f"evaluate.command was stopped after {settings.timeout:,g} seconds on {label}."
                f"{tail}\nIf it needs longer, raise evaluate.timeout."
            )
        if status:
            raise CheckFailed(f"evaluate.command ended with status {status} on {label}.{tail}")
        try:
            writes = any(OUTPUT_PLACEHOLDER in word for word in settings.command)
            figures = (
                _read_written_json(output) if writes else _read_printed_json(LocalFile(printed))
            )
        except InputError as error:
            reason = make_quotable(str(error), variables)
            raise CheckFailed(f"evaluate.command gave no scores for {label}. {reason}") from None
    found = dict(_flatten(figures))
    return Scorecard(
        scores={
            name: _extract_score(found, name, better, label, variables)
            for name, better in settings.metrics.items()
        }
    )


def _start_command(words: list[str], folder: str, stdout: IO[bytes]) -> Child:
    """Starts `evaluate.command`, given as `words`, as a supervised child process in `folder`.

    Raises InputError if it cannot start.
    """
    try:
        return start_program(words, cwd=folder, stdout=stdout)
    except OSError as error:
        raise InputError(f"Cannot start evaluate.command: {error.strerror}.") from None


def _read_written_json(output: Path) -> Any:
    """Parses the .json file that `evaluate.command` wrote under the folder `output`.

    Raises InputError unless there is exactly one such file.
    """
    files = sorted(output.rglob("*.json"))
    if len(files) != 1:
        raise InputError(f"It wrote {len(files)} .json files into {OUTPUT_PLACEHOLDER}, not one.")
    return parse_json(read_text(LocalFile(files[0]), MAX_SCORES_BYTES), files[0].name)


def _read_printed_json(file: File) -> Any:
    """Parses the JSON object at the end of `file`, which holds what `evaluate.command` printed.

    A program may log before that object, so it is read from the last line that starts with `{`.
    """
    text = read_text(file, MAX_SCORES_BYTES)
    starts = [found.start() for found in re.finditer(r"^\{", text, re.MULTILINE)]
    return parse_json(text[starts[-1] if starts else 0 :], "What it printed")


def _flatten(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields (dotted path, value) for each value in nested JSON objects that is not an object.

    lm-evaluation-harness's affixes are dropped, so `{"results": {"arc": {"acc,none": 0.5}}}` gives
    `("arc.acc", 0.5)`. `name` is the path of `value` itself.
    """
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flatten(inner, f"{name}.{key}" if name else key)
    else:
        yield _short_name(name), value


def _short_name(name: str) -> str:
    """Drops lm-evaluation-harness's affixes: `results.arc.acc,none` becomes `arc.acc`."""
    return name.removeprefix("results.").removesuffix(",none")


def _extract_score(
    found: dict[str, Any], name: str, better: Direction, label: str, variables: Variables
) -> Score:
    """Returns the score `name` from `found`, the output of `evaluate.command` by dotted key.

    Its standard error is included if there is a matching key, such as `acc_stderr` for `acc`.
    Raises CheckFailed unless the score is there as a finite number, or as a list of such numbers.
    That error calls the model `label`, and hides the values of `variables`.
    """
    short = _short_name(name)
    if short not in found:
        numbers = [
            make_quotable(key, variables) for key, value in found.items() if _is_finite(value)
        ]
        raise CheckFailed(f"evaluate.command gave no {name} for {label}. It gave:{listed(numbers)}")
    value = found[short]
    values = value if isinstance(value, list) else [value]
    if not (values and all(map(_is_finite, values))):
        given = make_quotable(repr(value)[:_MAX_VALUE_CHARACTERS], variables)[:60]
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
    """Tells whether `value` is a number, not NaN, whose magnitude is below 1e100."""
    return isinstance(value, int | float) and abs(value) < MAX_FIGURE  # False for NaN too.
