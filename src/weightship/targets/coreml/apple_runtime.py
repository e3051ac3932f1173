"""Checks that Core ML itself can compile and run the packages, which is only possible on a Mac."""

import importlib.util
import platform
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from weightship.errors import CheckFailed, first_line
from weightship.release.manifest import Check, not_run, passed
from weightship.targets.coreml import graph
from weightship.targets.coreml.evaluator import CannotEvaluate, probe_inputs
from weightship.targets.coreml.package import Package
from weightship.targets.coreml.toolkit import load_coremltools

_CHECK = "coreml-apple-runtime"
_MACOS_BY_SPECIFICATION = {6: 12, 7: 13, 8: 14, 9: 15, 10: 26}


def check_on_apple_runtime(packages: Sequence[Package]) -> Check:
    """Compiles each .mlpackage with Core ML, and checks that its functions predict finite values.

    The check is "not run" without Apple's runtime, on a macOS that is too old for a package, or if
    no test input can be made for one. Any other failure raises CheckFailed.
    """
    macos = _macos_with_runtime()
    if macos is None:
        return not_run(_CHECK, "Compiling and predicting need Apple's runtime, on macOS.")
    newest = max(package.spec.specificationVersion for package in packages)
    if macos < _MACOS_BY_SPECIFICATION.get(newest, macos + 1):
        return not_run(_CHECK, f"macOS {macos} cannot run a model of specification {newest}.")
    for package in packages:
        try:
            _compile_and_predict(package)
        except CannotEvaluate as error:
            return not_run(_CHECK, f"For {Path(package.label).name}, {error}.")
        except CheckFailed:
            raise
        except Exception as error:  # The runtime's errors come through as several types.
            raise CheckFailed(f"Core ML cannot run {package.label}: {first_line(error)}") from error
    return passed(_CHECK, f"Core ML on macOS {macos} compiles it, and predicts finite values.")


def _macos_with_runtime() -> int | None:
    """Returns the major version of macOS, or None if coremltools cannot reach Core ML here."""
    version = platform.mac_ver()[0]
    if not version:
        return None
    load_coremltools()
    has_runtime = importlib.util.find_spec("coremltools.libcoremlpython") is not None
    return int(version.split(".")[0]) if has_runtime else None


def _compile_and_predict(package: Package) -> None:
    """Compiles an .mlpackage with Core ML, and runs each of its functions on seeded test inputs.

    Raises CheckFailed for an output that is not finite, and CannotEvaluate for an input that cannot
    be made.
    """
    models = load_coremltools().models
    is_multifunction = bool(package.spec.description.functions)
    with tempfile.TemporaryDirectory() as scratch:
        compiled = models.utils.compile_model(package.label, str(Path(scratch, "model.mlmodelc")))
        for function, interface in graph.interfaces(package.spec).items():
            if not all(feature.type.HasField("multiArrayType") for feature in interface.input):
                raise CannotEvaluate("only array inputs can be made")
            model = models.CompiledMLModel(
                compiled, function_name=function if is_multifunction else None
            )
            for length, feed in probe_inputs(package.spec, function).items():
                inputs = {feature.name: feed[feature.name] for feature in interface.input}
                outputs = model.predict(inputs, model.make_state() if interface.state else None)
                for name, values in outputs.items():
                    if isinstance(values, np.ndarray) and not np.isfinite(values).all():
                        raise CheckFailed(
                            f"Core ML predicts NaN or infinity in {name} of {function} of "
                            f"{package.label}, at {length} length."
                        )
