"""Plans a conversion, and hands the work to a process of its own."""

import tempfile
from pathlib import Path

from weightship.changes import Change, action
from weightship.datasets.audio import Clip, read_clip
from weightship.errors import InputError
from weightship.processes.isolated import run_isolated
from weightship.recipe.coreml import CoreML
from weightship.release.manifest import Check, FileRecord, InputRecord
from weightship.storage.text import digest_of
from weightship.targets.coreml.toolkit import OTHER_FRAMEWORKS
from weightship.targets.target import Written

ARCHITECTURES = ("Wav2Vec2ForCTC", "HubertForCTC", "ParakeetForCTC")
_CHANGE_BYTES = {"files", "model_name", "version", "precision", "minimum_target"}


def plan_conversion(settings: CoreML, architecture: str | None) -> tuple[Change, ...]:
    if architecture not in ARCHITECTURES:
        raise InputError(
            f"coreml.convert needs a speech model with a CTC head, and this is {architecture}.\n"
            f"It converts {', '.join(ARCHITECTURES)}."
        )
    for path in settings.audio:
        read_clip(path)
    return (_describe(settings),)


def convert_saved_model(settings: CoreML, model_folder: Path, folder: Path) -> Written:
    clips = [read_clip(path) for path in settings.audio]
    # In a process of its own, because coremltools numbers ops with global counters.
    # In staging, where there is room for it, and where a crashed run's is cleared.
    with tempfile.TemporaryDirectory(dir=model_folder, prefix=".coreml-") as scratch:
        files, checks = run_isolated(
            _convert,
            settings,
            model_folder,
            folder,
            clips,
            without=OTHER_FRAMEWORKS,
            scratch=Path(scratch),
        )
    inputs = [InputRecord(role="audio", location=clip.label, digest=clip.sha256) for clip in clips]
    # The model is covered by the identity of the step that saved it.
    identity = digest_of([settings.model_dump(include=_CHANGE_BYTES), sorted({*settings.windows})])
    return Written(files, identity, tuple(inputs), (_describe(settings),), checks)


def _convert(
    settings: CoreML, model_folder: Path, folder: Path, clips: list[Clip]
) -> tuple[dict[str, FileRecord], tuple[Check, ...]]:
    """Imports the converter in the worker, so that the caller does not load torch for it."""
    from weightship.targets.coreml.conversion.building import build_bundle

    return build_bundle(settings, model_folder, folder, clips)


def _describe(settings: CoreML) -> Change:
    windows = ", ".join(f"{seconds:g} s" for seconds in sorted(set(settings.windows)))
    return action(
        "Converted",
        "convert",
        f"to Core ML in {settings.precision}, for {settings.minimum_target} and later, "
        f"taking audio of up to {windows}.",
    )
