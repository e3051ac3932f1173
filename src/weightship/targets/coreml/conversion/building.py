"""Traces a saved CTC model into Core ML packages, writes the bundle, and checks what it wrote.

The packages' bytes do not vary between runs. This module runs in the worker process that
`convert.py` starts.
"""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from weightship.datasets.audio import Clip
from weightship.errors import Error, InputError, first_line
from weightship.recipe.targets import CoreML
from weightship.release.manifest import Check, FileRecord
from weightship.storage.files import File, LocalFile
from weightship.storage.folders import LocalFolder
from weightship.storage.text import json_file
from weightship.targets.coreml import graph
from weightship.targets.coreml.bundle import compiled_name, licence_files, under_folder, write_files
from weightship.targets.coreml.conversion.agreement import (
    ENCODER_NAMES,
    PREPROCESSOR_NAMES,
    ConvertedBundle,
    check_agreement,
    check_transcripts,
)
from weightship.targets.coreml.conversion.speech_model import SpeechModel, load_speech_model
from weightship.targets.coreml.ctc import check_vocabulary
from weightship.targets.coreml.package import (
    PACKAGE_MANIFEST,
    Package,
    read_package,
    with_fixed_identifiers,
)
from weightship.targets.coreml.toolkit import load_coremltools

_CONVERSION_DATE = "com.github.apple.coremltools.conversion_date"
_KEPT_IN_FLOAT32 = "float32_norm"  # A module in an attribute of this name stays in float32.

_log = logging.getLogger(__name__)


def build_bundle(
    settings: CoreML, model_folder: Path, folder: Path, clips: Sequence[Clip]
) -> tuple[dict[str, FileRecord], tuple[Check, ...]]:
    """Converts the CTC speech model in `model_folder` to Core ML in `folder`, and checks it.

    It writes a preprocessor package, an encoder package, a vocabulary, a config and the licences.
    Returns each file's size and hash by path, and the checks. `clips` are sounds that Core ML's
    graphs and transformers must transcribe alike.
    """
    speech, names = load_speech_model(model_folder), settings.files
    windows = _window_sizes(settings.windows, speech)
    files = _write_packages(speech, windows, settings, folder)
    packages = {name: read_package(folder / name) for name in (names.preprocessor, names.encoder)}
    auxiliary_files = licence_files(LocalFolder(model_folder)) | {
        names.vocabulary: json_file(names.vocabulary, speech.tokens),
        names.config: json_file(names.config, _bundle_config(speech, windows, settings, packages)),
    }
    files |= write_files(folder, auxiliary_files)

    _log.info("Comparing the Core ML graphs with torch")
    preprocessor, encoder = packages.values()
    converted = ConvertedBundle(preprocessor, encoder, windows)
    vocabulary = LocalFile(folder / names.vocabulary)
    vocabulary_check = check_vocabulary(encoder.spec, encoder.label, vocabulary, speech.blank_id)
    return files, (
        vocabulary_check,
        *check_agreement(converted, speech, settings.precision),
        check_transcripts(converted, speech, clips),
    )


def _window_sizes(seconds: Sequence[float], speech: SpeechModel) -> dict[str, int]:
    """Converts the fixed audio lengths `seconds` to numbers of samples, shortest first.

    Each is keyed by the name of the Core ML function that will take it, such as `window_7_5s`, or
    `main` if there is only one. Raises InputError if one is too short to give a frame of logits.
    """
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
    """Converts a speech model's preprocessor and encoder to two .mlpackages in `folder`.

    Each gets a function for each entry of `windows`, which maps its name to a number of audio
    samples. The preprocessor is always in float32, and the encoder in `settings.precision`. Returns
    the size and hash of each file by path.
    """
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
            files = _convert_module(
                module, examples, names, precision, settings.minimum_target, Path(scratch)
            )
            records |= write_files(folder, under_folder(name, files))
    return records


def _bundle_config(
    speech: SpeechModel, windows: Mapping[str, int], settings: CoreML, packages: dict[str, Package]
) -> dict[str, Any]:
    """Returns the config.json that tells an app how to run the converted Core ML `packages`.

    It holds entries such as the sample rate, the CTC blank's id, the audio samples that each
    function takes (`windows`), and each package's input and output shapes for the default function,
    the longest.
    """
    default = list(windows)[-1]

    def shapes(package: Package) -> dict[str, Any]:
        """Returns the input and output shapes of the package's default function, by name."""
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


def _convert_module(
    module: torch.nn.Module,
    examples: Mapping[str, Sequence[torch.Tensor]],
    names: Sequence[str],
    precision: str,
    target: str,
    scratch: Path,
) -> dict[str, File]:
    """Converts a torch module to a Core ML .mlpackage, and returns the package's files by path.

    The package has one function for each example, and the last is the default. The date that
    coremltools writes is removed and its random identifiers are replaced, so that the bytes repeat.

    Args:
        module: Maps a signal and its length to another signal and its length.
        examples: Inputs to trace with, by function name. A lone function is called `main` instead.
        names: The names of the two inputs, then of the two outputs.
        precision: "float16" or "float32".
        target: The oldest system that must run the package, such as iOS18.
        scratch: An empty folder, which must outlive the returned files.
    """
    coremltools = load_coremltools()
    paths = {function: str(scratch / f"{function}.mlpackage") for function in examples}
    try:
        for function, example in examples.items():
            _trace_and_convert(module, example, names, precision, target).save(paths[function])
        path = paths[function]
        if len(paths) > 1:
            functions = coremltools.utils.MultiFunctionDescriptor()
            for function in paths:
                functions.add_function(paths[function], "main", function)
            functions.default_function_name = function
            path = str(scratch / "multifunction.mlpackage")
            coremltools.utils.save_multifunction(functions, path)
    except OSError:
        raise
    except Exception as error:  # Tracing and coremltools raise every kind.
        raise Error(f"coremltools cannot convert this model: {first_line(error)}") from error
    package = read_package(Path(path))
    package.spec.description.metadata.userDefined.pop(_CONVERSION_DATE, None)
    files = package.files_with(package.spec)
    return files | {PACKAGE_MANIFEST: with_fixed_identifiers(files[PACKAGE_MANIFEST])}


def _trace_and_convert(
    module: torch.nn.Module,
    example: Sequence[torch.Tensor],
    names: Sequence[str],
    precision: str,
    target: str,
) -> Any:
    """Traces a torch module on `example`, and converts it to a Core ML model of fixed shapes.

    `example` is a signal and its length. `names` names those two inputs and then the two outputs.
    `target` is the oldest system that must run the model, such as iOS18.
    """
    coremltools = load_coremltools()
    signal, length, output, output_length = names
    with torch.no_grad(), warnings.catch_warnings(), _allow_one_element_casts():
        warnings.simplefilter("ignore")  # They say that shapes are fixed, which is intended.
        return coremltools.convert(
            torch.jit.trace(module, tuple(example), check_trace=False),
            inputs=[
                coremltools.TensorType(signal, tuple(example[0].shape), np.float32),
                coremltools.TensorType(length, (1,), np.int32),
            ],
            outputs=[
                coremltools.TensorType(output, dtype=np.float32),
                coremltools.TensorType(output_length, dtype=np.int32),
            ],
            compute_precision=(
                _float16_after(signal) if precision == "float16" else coremltools.precision.FLOAT32
            ),
            minimum_deployment_target=getattr(coremltools.target, target),
            skip_model_load=True,
        )


def _float16_after(signal: str) -> Any:
    """Returns a coremltools `compute_precision` with float16 only downstream of the input `signal`.

    Ops that compute only on lengths keep their precision, because float16 cannot count past 2,048
    exactly. So do the ops of a module that is held in an attribute called `float32_norm`.
    """
    on_signal_path: set[Any] = set()

    def is_float16(op: Any) -> bool:
        """Tells whether `op` depends on the signal input, and is in no `float32_norm` module."""
        if op not in on_signal_path:
            # The pass inserts casts as it goes, so follow the graph as it is now.
            block = op.enclosing_block
            waiting = list(block.inputs[signal].child_ops)
            on_signal_path.clear()
            while waiting:
                if (child := waiting.pop()) not in on_signal_path:
                    on_signal_path.add(child)
                    waiting += [op for result in child.outputs for op in result.child_ops]
        is_kept = any(_KEPT_IN_FLOAT32 in scope for scope in op.scopes.values())
        return op in on_signal_path and not is_kept

    return load_coremltools().transform.FP16ComputePrecision(op_selector=is_float16)


@contextlib.contextmanager
def _allow_one_element_casts() -> Iterator[None]:
    """Patches coremltools, in the `with` block, to cast a one-element constant array to a scalar.

    coremltools 9.0 calls `int` on such arrays, which NumPy 2.4 refuses.
    """
    from coremltools.converters.mil import Builder
    from coremltools.converters.mil.frontend.torch import ops

    original = ops._cast

    def cast(context: Any, node: Any, dtype: type, dtype_name: str) -> None:
        """Casts a one-element constant array to a scalar, and leaves other casts to coremltools."""
        value = context[node.inputs[0]]
        if value.can_be_folded_to_const() and np.shape(value.val) and np.size(value.val) == 1:
            context.add(Builder.const(val=dtype(value.val.item()), name=node.name), node.name)
        else:
            original(context, node, dtype, dtype_name)

    ops._cast = cast
    try:
        yield
    finally:
        ops._cast = original
