"""Records what each released GGUF file predicts, by which `verify --server` knows it again."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from weightship.inference.predictions import Predictions, TopTokens, last_read, top_tokens
from weightship.processes.isolated import run_isolated
from weightship.release.evidence import Passage
from weightship.targets.gguf.installation import LlamaCpp
from weightship.targets.gguf.kind import GgufFiles
from weightship.targets.gguf.libllama import LoadedModel, load_model
from weightship.targets.target import Reference, worker_threads

_log = logging.getLogger(__name__)


def record_files(files: GgufFiles, reference: Reference) -> None:
    """Runs each released file on the passages of the probes, and has `reference` keep that."""
    if not (probes := reference.probes):
        return
    paths = {file_type: files.paths[file_type] for file_type in files.settings.types}
    is_blind = not any(files.folder.glob("mmproj-*.gguf"))
    found = run_isolated(_predict, files.llama_cpp, paths, probes.passages, worker_threads())
    for file_type, predictions in found.items():
        reference.record_predictions(f"the {file_type} file", predictions, is_blind=is_blind)


def _predict(
    llama_cpp: LlamaCpp, paths: Mapping[str, Path], passages: Sequence[Passage], threads: int
) -> dict[str, Predictions]:
    """Returns each file's predictions. Call it in a worker process.

    llama.cpp rounds the activations of a quantised file to 8 bits, and rounds them otherwise after
    any small change. A second run, with a server's cache, shows how far that moves the answers.
    """
    length, found = max(len(passage.token_ids()) for passage in passages), {}
    for file_type, path in paths.items():
        _log.info("Recording the %s file's answers", file_type)
        with load_model(llama_cpp, path, length=length, threads=threads) as model:
            tokens = {passage.key: _at_cuts(model, passage) for passage in passages}
        with load_model(llama_cpp, path, length=length, threads=threads, as_served=True) as model:
            found[file_type] = Predictions(tokens, _at_cuts(model, passages[0]))
    return found


def _at_cuts(model: LoadedModel, passage: Passage) -> list[TopTokens]:
    """Returns the likeliest tokens at each cut of a passage, which the model reads afresh."""
    model.clear_cache()
    wanted = last_read(passage)
    rows = enumerate(model.feed(passage.token_ids(), skip=wanted[0]), wanted[0])
    return [top_tokens(row) for index, row in rows if index in wanted]
