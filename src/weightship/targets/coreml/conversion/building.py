"""Converts a saved model, writes the bundle, and checks the files that it wrote."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from weightship.datasets.audio import Clip
from weightship.errors import InputError
from weightship.recipe.coreml import CoreML
from weightship.release.manifest import Check, FileRecord, passed
from weightship.storage.files import LocalFile
from weightship.storage.folders import LocalFolder
from weightship.storage.text import json_file
from weightship.targets.coreml import graph
from weightship.targets.coreml.bundle import compiled_name, inside, licence_files, write_files
from weightship.targets.coreml.conversion.agreement import (
    ENCODER_NAMES,
    PREPROCESSOR_NAMES,
    Converted,
    check_agreement,
    check_transcripts,
)
from weightship.targets.coreml.conversion.speech_model import SpeechModel, load_speech_model
from weightship.targets.coreml.conversion.tracing import convert_module
from weightship.targets.coreml.ctc import find_ctc_head
from weightship.targets.coreml.package import Package, read_package

_log = logging.getLogger(__name__)


def build_bundle(
    settings: CoreML, model_folder: Path, folder: Path, clips: Sequence[Clip]
) -> tuple[dict[str, FileRecord], tuple[Check, ...]]:
    speech, names = load_speech_model(model_folder), settings.files
    windows = _windows(settings.windows, speech)
    files = _write_packages(speech, windows, settings, folder)
    packages = {name: read_package(folder / name) for name in (names.preprocessor, names.encoder)}
    companions = licence_files(LocalFolder(model_folder)) | {
        names.vocabulary: json_file(names.vocabulary, speech.tokens),
        names.config: json_file(names.config, _config(speech, windows, settings, packages)),
    }
    files |= write_files(folder, companions)

    _log.info("Comparing the Core ML graphs with torch")
    preprocessor, encoder = packages.values()
    converted = Converted(preprocessor, encoder, windows)
    vocabulary = LocalFile(folder / names.vocabulary)
    head = find_ctc_head(encoder.spec, encoder.label, vocabulary, speech.blank_id)
    return files, (
        passed(
            "coreml-vocabulary", f"The vocabulary fits the {head.width} classes of {head.output}."
        ),
        *check_agreement(converted, speech, settings.precision),
        check_transcripts(converted, speech, clips),
    )


def _windows(seconds: Sequence[float], speech: SpeechModel) -> dict[str, int]:
    """Each function's name and its number of samples, shortest first."""
    counts = sorted({round(length * speech.sample_rate) for length in seconds})
    if counts[0] < speech.min_samples:
        shortest = speech.min_samples / speech.sample_rate
        raise InputError(f"coreml.windows: this model needs at least {shortest:g} s for one frame.")
    if len(counts) == 1:
        return {"main": counts[0]}
    return {f"window_{n / speech.sample_rate:.9g}s".replace(".", "_"): n for n in counts}


def _write_packages(
    speech: SpeechModel, windows: Mapping[str, int], settings: CoreML, folder: Path
) -> dict[str, FileRecord]:
    audio = {
        function: (torch.zeros(1, count), torch.tensor([count], dtype=torch.int32))
        for function, count in windows.items()
    }
    features = {function: speech.preprocessor(*example) for function, example in audio.items()}
    parts = [
        (settings.files.preprocessor, speech.preprocessor, audio, PREPROCESSOR_NAMES, "float32"),
        (settings.files.encoder, speech.encoder, features, ENCODER_NAMES, settings.precision),
    ]
    records: dict[str, FileRecord] = {}
    for name, module, examples, names, precision in parts:
        _log.info("Converting %s", name)
        with tempfile.TemporaryDirectory() as scratch:
            files = convert_module(
                module, examples, names, precision, settings.minimum_target, Path(scratch)
            )
            records |= write_files(folder, inside(name, files))
    return records


def _config(
    speech: SpeechModel, windows: Mapping[str, int], settings: CoreML, packages: dict[str, Package]
) -> dict[str, Any]:
    default = list(windows)[-1]

    def shapes(package: Package) -> dict[str, Any]:
        interface = graph.interfaces(package.spec)[default]
        return {
            side: {feature.name: list(feature.type.multiArrayType.shape) for feature in features}
            for side, features in (("inputs", interface.input), ("outputs", interface.output))
        }

    delimiter = getattr(speech.tokenizer, "word_delimiter_token", None)
    return {
        "model": settings.model_name or type(speech.model).__name__,
        "version": settings.version or "1.0.0",
        "sample_rate": speech.sample_rate,
        "vocab_size": len(speech.tokens),
        "blank_id": speech.blank_id,
        **({"word_delimiter": str(delimiter)} if delimiter else {}),
        "min_samples": speech.min_samples,
        "windows": dict(windows),
        "default_function": default,
        "models": {compiled_name(name): shapes(package) for name, package in packages.items()},
    }
