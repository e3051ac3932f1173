"""Runs the unchecked routes. A stage that several of them share is run once, and counts in each."""

import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.release.contenders import FLOOR, Route, Stage
from benchmarks.release.environments import python_of
from benchmarks.release.measuring import Figures, evict, measure, warm
from benchmarks.release.workspace import SCRIPTS, Workspace
from weightship.errors import Error
from weightship.targets.gguf.installation import CONVERTER_SCRIPT, require_llama_cpp

_PEAKS_OF_MEMORY = ("anonymous_megabytes", "resident_megabytes")
# No stage deletes a file, so the peaks of the disk add up too.
_SUMS = ("seconds", "cpu_seconds", "disk_megabytes", "read_megabytes")


def run_routes(
    routes: dict[str, Route], workspace: Workspace
) -> Iterator[tuple[str, Figures | str]]:
    """Yields each route's name as soon as it is done, with its figures or with why it failed."""
    stages = [*dict.fromkeys(stage for route in routes.values() for stage in route.stages)]
    waiting, done = dict(routes), {}
    for stage, result in _run_stages(stages, None, None, workspace):
        done[stage] = result
        for name, route in [*waiting.items()]:
            if stage in route.stages and isinstance(result, str):
                del waiting[name]
                yield name, result
            elif done.keys() >= {*route.stages}:
                del waiting[name]
                yield name, in_sequence({stage.name: done[stage] for stage in route.stages})


def in_sequence(stages: dict[str, Figures]) -> Figures:
    """Returns the figures of a route from those of its stages, which run one after the other."""
    sums = {key: sum(each[key] for each in stages.values()) for key in _SUMS}
    peaks = {key: max(each[key] for each in stages.values()) for key in _PEAKS_OF_MEMORY}
    return sums | peaks | {"stages": stages}


def _run_stages(
    stages: Sequence[Stage], source: Stage | None, folder: Path | None, workspace: Workspace
) -> Iterator[tuple[Stage, Figures | str]]:
    """Runs the stages that read `source`'s output in `folder`, each followed by its own readers.

    An output is deleted once its readers are done. The readers of a stage that failed do not run.
    """
    for stage in (each for each in stages if each.source == source):
        with workspace.scratch() as scratch:
            output = scratch / "output"
            try:
                figures = _run_stage(stage, folder, output, workspace)
            except (SystemExit, Error) as failure:  # A peer may not fit in memory.
                yield stage, str(failure)
            else:
                yield stage, figures
                yield from _run_stages(stages, stage, output, workspace)


def _run_stage(stage: Stage, source: Path | None, output: Path, workspace: Workspace) -> Figures:
    """Times one stage, which reads the `source` folder or else the base and the adapter."""
    print(f"{workspace.size}: running {stage.name}", file=sys.stderr)
    inputs = workspace.inputs(stage.model)
    if source:
        warm(source)
    else:
        evict(inputs)
    folders = [source] if source else [inputs / "base", inputs / "adapter"]
    script = [python_of(stage.environment, workspace.root), "-P", SCRIPTS / "peers.py"]
    command = [*script, stage.function, *folders, output, *stage.options, *_program_of(stage)]
    figures, printed = measure(command, [output.parent, workspace.temporary])
    if not source and stage != FLOOR:
        workspace.require_merged(stage.model, output)
    if loaded := re.search(r"^seconds once loaded: (\S+)$", printed, re.MULTILINE):
        figures["seconds_once_loaded"] = float(loaded[1])
    return figures


def _program_of(stage: Stage) -> list[Path]:
    """Returns the part of llama.cpp that a stage runs, if any: the one that weightship uses."""
    if stage.function == "gguf_convert":
        return [require_llama_cpp()[0] / CONVERTER_SCRIPT]
    return [require_llama_cpp()[1].quantize] if stage.function == "llama_quantize" else []
