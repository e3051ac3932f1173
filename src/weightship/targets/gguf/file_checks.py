"""Checks the GGUF files in llama.cpp: their logits, window and stops, and float16's range.

The F16 file must answer like the saved model. Each other file may lose only so much.

llama.cpp computes in float32. But by default it rounds the keys and values to float16, and also the
input of each F16 matrix. The comparison of logits avoids both, so a separate pass with the defaults
looks for overflows.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from weightship.checkpoints.formats.gguf_file import read_header
from weightship.checks.float16 import LARGEST, overflow_error
from weightship.checks.logits import Match, Quality, check_logits
from weightship.errors import CheckFailed, listed
from weightship.release.manifest import Check, passed
from weightship.storage.files import LocalFile
from weightship.targets.gguf.context import SHORT_WINDOW, shared_length
from weightship.targets.gguf.installation import LlamaCpp
from weightship.targets.gguf.libllama import LoadedModel, load_model
from weightship.targets.gguf.quantising import slab_starts
from weightship.tensors.byte_scans import find_non_finite

# conda-forge's llama.cpp has no vector instructions, so BLAS is many times quicker. But that holds
# a whole matrix in float32, so it is used only if no tensor has more elements than this.
_BLAS_ELEMENTS = 320_000_000

# Few, because llama.cpp is slow without BLAS, and activations are largest at the first tokens.
_OVERFLOW_TOKENS = 32
_OVERFLOW_HINT = (
    "llama.cpp holds keys, values and the input of an F16 matrix in float16. If this is the F16 "
    "file, choose BF16 or Q8_0 in gguf.types; otherwise remove gguf."
)

_WINDOW_CHECK = "gguf attention window"
# Cut off from its first tokens, a model magnifies rounding. On SmolLM2, float16 then cost a KL of
# 2e-5, and a window that one layer lost at least 0.08.
_WINDOW_SLACK = 10
_WINDOW_HINT = (
    "Limit the model to the length at which both agree, with "
    "`config: {{max_position_embeddings: {}}}`, or remove gguf."
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckJob:
    """The GGUF files to check, and what the worker process compares them with.

    Attributes:
        llama_cpp: The installation that runs them.
        files: Their paths by file type, with F16 among them.
        released: The file types that stay in the release.
        ids: The token ids to run.
        text_length: How many of `ids`, from the start, are real text. Quality is measured on those.
        logits: An .npy file with the saved model's logits, a row for each of `ids`.
        stops: The token ids at which generation must end, with their text.
        criteria: The bounds on the logits, by file type.
        threads: How many threads llama.cpp may use.
        window: The model's attention window, or None if it has none.
        short_window_logits: The saved model's logits for the first of `ids` with `SHORT_WINDOW`,
            in an .npy file. None if it has no window, or if `ids` or the context's cap settle it.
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
    window: int | None
    short_window_logits: Path | None
    needs_blas: bool = False


class OverflowsWithoutBlas(CheckFailed):
    """The F16 file gave NaN, perhaps only because ggml's own products round their inputs."""


def check_files(job: CheckJob) -> list[Check]:
    """Checks the job's GGUF files in libllama: their logits, window, stop tokens and overflows.

    The F16 file must answer like the saved model, and each other file must stay within its KL
    limit. Call this in a worker process. Raises CheckFailed at the first failure. Its subclass
    OverflowsWithoutBlas means that the F16 file overflowed in ggml's own matrix products: try again
    in a new process with `job.needs_blas` set.
    """
    with _load(job, "F16") as model:
        window = _compare_windows(job.window, model)
        checks = [
            _check_file_logits(job, "F16", model, job.ids),
            _check_stops(job, model.stop_ids()),
        ]
    if window:
        checks.append(passed(_WINDOW_CHECK, window + _probe_short_window(job)))
    for file_type in job.files:
        if file_type != "F16":
            with _load(job, file_type) as model:
                checks.append(_check_file_logits(job, file_type, model, job.ids[: job.text_length]))
    # These come last, because they run without BLAS, which the process then cannot load again.
    return checks + [
        _check_no_overflow(job.llama_cpp, job.files[file_type], file_type, job.ids, job.threads)
        for file_type in job.released
    ]


def require_finite_weights(f16: Path) -> None:
    """Raises CheckFailed if a weight became infinite in the conversion to the F16 file."""
    header = read_header(LocalFile(f16))

    def is_too_large(name: str) -> bool:
        """Tells whether the F16 file's tensor `name` holds an infinity or NaN."""
        starts = slab_starts(header.tensors[name])
        parts = (header.read_rows(name, first, starts.step) for first in starts)
        return any(find_non_finite(memoryview(part), "float16") for part in parts)

    names = (name for name, tensor in header.tensors.items() if tensor.type == "F16")
    if too_large := list(filter(is_too_large, names)):
        raise CheckFailed(
            f"These tensors have weights above {LARGEST:,}, which float16 cannot hold:"
            f"{listed(too_large)}\nEvery GGUF file is made from the F16 file or proven against "
            "it. Remove gguf, and serve the model in bfloat16."
        )


def _check_stops(job: CheckJob, found: set[int]) -> Check:
    """Checks that the token ids at which llama.cpp stops, `found`, include all of `job.stops`.

    Those are the ids at which transformers stops, and a missing one raises CheckFailed. llama.cpp
    also guesses further stop tokens from their names, which the passed check only lists.
    """
    if lost := [repr(text) for index, text in job.stops.items() if index not in found]:
        raise CheckFailed(f"llama.cpp would not stop where transformers does, at:{listed(lost)}")
    further = sorted(found - job.stops.keys())
    stops = ", ".join(f"`{text}`" for text in job.stops.values()) or "no token"
    guessed = f", and by their names at the ids {further}" if further else ""
    return passed("gguf stops", f"llama.cpp stops at {stops}{guessed}")


def _compare_windows(window: int | None, model: LoadedModel) -> str | None:
    """Says how llama.cpp keeps to the attention `window`, or returns None if there is none to keep.

    Raises CheckFailed if llama.cpp uses another window or none, and the file's context is long
    enough for that to matter.
    """
    length = shared_length(window, model.window)
    if length is None:
        return f"llama.cpp uses the model's window of {window:,} tokens" if window else None
    if length < model.context_length:
        ours, theirs = (f"{n:,} tokens" if n else "all" for n in (window, model.window))
        raise CheckFailed(
            f"llama.cpp loses the model's attention window: it attends to {theirs} where "
            f"transformers attends to {ours}.\n{_WINDOW_HINT.format(length)}"
        )
    return f"the context is capped at {model.context_length:,} tokens" if window else None


def _probe_short_window(job: CheckJob) -> str:
    """Compares the F16 file with the saved model past the window, once both have it shortened.

    That shows that the same layers have the window, and that it ends at the same token. Returns a
    clause for the check's detail, which is empty if there is nothing to run or llama.cpp takes no
    other length. Raises CheckFailed on a difference.
    """
    if job.short_window_logits is None:
        return ""
    architecture = read_header(LocalFile(job.files["F16"])).metadata["general.architecture"]
    with _load(job, "F16", {f"{architecture}.attention.sliding_window": SHORT_WINDOW}) as model:
        if model.window != SHORT_WINDOW:
            return ""
        fault = "llama.cpp loses the model's attention window in some layers, or adds it to others"
        hint = _WINDOW_HINT.format(job.window)
        criterion = Match(_WINDOW_CHECK, fault, hint, _WINDOW_SLACK * job.criteria["F16"].max_kl)
        expected = np.load(job.short_window_logits, mmap_mode="r")
        check = check_logits(criterion, expected, model.feed(job.ids[: len(expected)]))
    return f"; with it cut to {SHORT_WINDOW} in both, {check.detail}"


def _uses_blas(job: CheckJob) -> bool:
    """Tells whether the job's files are run with BLAS."""
    tensors = read_header(LocalFile(job.files["F16"])).tensors.values()
    return job.needs_blas or max(math.prod(each.shape) for each in tensors) <= _BLAS_ELEMENTS


def _load(
    job: CheckJob, file_type: str, overrides: Mapping[str, int] = {}
) -> AbstractContextManager[LoadedModel]:
    """Loads the job's GGUF file of `file_type` for a `with` block, to compare its logits."""
    return load_model(
        job.llama_cpp,
        job.files[file_type],
        length=len(job.ids),
        threads=job.threads,
        with_blas=_uses_blas(job),
        overrides=overrides,
    )


def _check_file_logits(
    job: CheckJob, file_type: str, model: LoadedModel, ids: Sequence[int]
) -> Check:
    """Runs `model`, the file of `file_type`, on `ids`, and compares logits with the saved model's.

    Raises CheckFailed if the logits are outside the job's bound for that type.
    """
    _log.info("Running the %s file in llama.cpp", file_type)
    rows = model.feed(ids)
    found = _require_finite_rows(rows) if file_type == "F16" and not _uses_blas(job) else rows
    return check_logits(job.criteria[file_type], np.load(job.logits, mmap_mode="r"), found)


def _require_finite_rows(rows: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields each row of logits, but raises OverflowsWithoutBlas if its maximum is not finite.

    That error tells the caller to run the GGUF file again, with BLAS for its matrix products.
    """
    for row in rows:
        if not np.isfinite(row.max()):
            raise OverflowsWithoutBlas
        yield row


def _check_no_overflow(
    llama_cpp: LlamaCpp, path: Path, file_type: str, ids: Sequence[int], threads: int
) -> Check:
    """Checks that a GGUF file gives no NaN or infinity with llama.cpp's default float16 cache.

    It runs the first 32 of `ids` as a server would, and raises CheckFailed with the name of the
    first matrix product that overflows.
    """
    ids = ids[:_OVERFLOW_TOKENS]
    with load_model(llama_cpp, path, length=len(ids), threads=threads, as_served=True) as model:
        list(model.feed(ids, skip=len(ids) - 1))
    if model.overflows:
        raise overflow_error(
            f"In llama.cpp, the {file_type} file", model.overflows[0], _OVERFLOW_HINT
        )
    detail = f"with llama.cpp's default arithmetic and cache, over {len(ids)} tokens"
    return passed(f"gguf {file_type} finite", detail)
