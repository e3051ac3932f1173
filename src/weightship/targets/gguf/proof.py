"""Proves the F16 file in llama.cpp, ties each other file to it, and measures what it has lost."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from weightship.checkpoints.formats.gguf_file import read_header
from weightship.checks.logits import Match, Quality, check_logits
from weightship.errors import CheckFailed, listed
from weightship.release.manifest import Check, passed
from weightship.storage.files import LocalFile
from weightship.targets.gguf.finite import check_finite
from weightship.targets.gguf.installation import LlamaCpp
from weightship.targets.gguf.libllama import running
from weightship.targets.gguf.tie import tie

# conda-forge's llama.cpp has no vector instructions, so BLAS is many times quicker. But that holds
# a whole matrix in float32.
_BLAS_ELEMENTS = 320_000_000

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """What the files are held against.

    Attributes:
        files: By type, with F16 among them.
        released: The types that stay in the release.
        text_length: How many of `ids` are real text. Quality is measured on those.
        logits: An .npy file with the saved model's, a row for each of `ids`.
        stops: The ids at which generation must end, with their text.
        criteria: By type, what the file's logits are held to.
        needs_blas: Whether to use BLAS however large the matrices are.
    """

    llama_cpp: LlamaCpp
    files: Mapping[str, Path]
    released: Sequence[str]
    ids: Sequence[int]
    text_length: int
    logits: Path
    stops: Mapping[int, str]
    criteria: Mapping[str, Match | Quality]
    threads: int
    needs_blas: bool = False


class OverflowsWithoutBlas(CheckFailed):
    """The F16 file gave NaN, perhaps only because ggml's own products round their inputs."""


def prove(trial: Trial) -> list[Check]:
    """Runs every check that needs llama.cpp's library. Call it in a process of its own."""
    matched, stops = _check_file(trial, "F16", trial.ids)
    checks = [matched, _stops(trial, stops)]
    for kind, path in trial.files.items():
        if kind != "F16":
            checks.append(tie(trial.llama_cpp, trial.files["F16"], path, kind))
            checks.append(_check_file(trial, kind, trial.ids[: trial.text_length])[0])
    # Last, because these run without BLAS.
    return checks + [
        check_finite(trial.llama_cpp, trial.files[kind], kind, trial.ids, trial.threads)
        for kind in trial.released
    ]


def _stops(trial: Trial, found: set[int]) -> Check:
    if lost := [repr(text) for index, text in trial.stops.items() if index not in found]:
        raise CheckFailed(f"llama.cpp would not stop where transformers does, at:{listed(lost)}")
    further = sorted(found - trial.stops.keys())
    stops = ", ".join(f"`{text}`" for text in trial.stops.values()) or "no token"
    guessed = f", and by their names at the ids {further}" if further else ""
    return passed("gguf stops", f"llama.cpp stops at {stops}{guessed}")


def _check_file(trial: Trial, file_type: str, ids: Sequence[int]) -> tuple[Check, set[int]]:
    """Returns the check of the file's logits, and the ids at which llama.cpp stops."""
    _log.info("Running the %s file in llama.cpp", file_type)
    expected, path = np.load(trial.logits, mmap_mode="r"), trial.files[file_type]
    largest = max(math.prod(each.shape) for each in read_header(LocalFile(path)).tensors.values())
    with_blas = trial.needs_blas or largest <= _BLAS_ELEMENTS
    with running(
        trial.llama_cpp, path, length=len(ids), threads=trial.threads, with_blas=with_blas
    ) as model:
        rows = model.feed(ids)
        found = _finite(rows) if file_type == "F16" and not with_blas else rows
        return check_logits(trial.criteria[file_type], expected, found), model.stops()


def _finite(rows: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Passes on rows of logits, and raises OverflowsWithoutBlas at one that has overflowed."""
    for row in rows:
        if not np.isfinite(row.max()):
            raise OverflowsWithoutBlas
        yield row
