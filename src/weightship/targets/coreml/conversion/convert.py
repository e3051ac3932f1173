"""Plans the conversion of a saved model to Core ML, and hands the work to a worker process."""

import tempfile
from pathlib import Path

from weightship.changes import Change, action
from weightship.datasets.audio import Clip, read_clip
from weightship.errors import InputError
from weightship.processes.isolated import run_isolated
from weightship.recipe.targets import CoreML
from weightship.release.manifest import Check, FileRecord, InputRecord
from weightship.storage.text import digest_of
from weightship.targets.coreml.toolkit import OTHER_FRAMEWORKS
from weightship.targets.target import Written

ARCHITECTURES = ("Wav2Vec2ForCTC", "HubertForCTC", "ParakeetForCTC")
_SETTINGS_THAT_CHANGE_BYTES = {"files", "model_name", "version", "precision", "minimum_target"}


def plan_conversion(settings: CoreML, architecture: str | None) -> tuple[Change, ...]:
    """Checks that `coreml.convert` can run, and returns a sentence on what it will do.

    Raises InputError unless `architecture` is a transformers class that can be converted, such as
    `Wav2Vec2ForCTC`, and the sound files in `settings.audio` can be read. `architecture` is None if
    the recipe has no checkpoint.
    """
    if architecture not in ARCHITECTURES:
        raise InputError(
            f"coreml.convert needs a speech model with a CTC head, and this is {architecture}.\n"
            f"It converts {', '.join(ARCHITECTURES)}."
        )
    for path in settings.audio:
        read_clip(path)
    return (_description(settings),)


def convert_saved_model(settings: CoreML, model_folder: Path, folder: Path) -> Written:
    """Converts the CTC speech model in `model_folder` to Core ML in `folder`, and checks it.

    The work is done in a process of its own. Returns the files' hashes and the checks, for the
    release's manifest.
    """
    clips = [read_clip(path) for path in settings.audio]
    # In a process of its own, because coremltools numbers ops with global counters.
    # Its scratch folder is in staging, where there is room, and where a crashed run's is cleared.
    with tempfile.TemporaryDirectory(dir=model_folder, prefix=".coreml-") as scratch:
        files, checks = run_isolated(
            _build_in_worker,
            settings,
            model_folder,
            folder,
            clips,
            without=OTHER_FRAMEWORKS,
            scratch=Path(scratch),
        )
    inputs = [InputRecord(role="audio", location=clip.label, digest=clip.sha256) for clip in clips]
    # The model is covered by the identity of the step that saved it.
    identity = digest_of(
        [settings.model_dump(include=_SETTINGS_THAT_CHANGE_BYTES), sorted({*settings.windows})]
    )
    return Written(files, identity, tuple(inputs), (_description(settings),), checks)


def _build_in_worker(
    settings: CoreML, model_folder: Path, folder: Path, clips: list[Clip]
) -> tuple[dict[str, FileRecord], tuple[Check, ...]]:
    """Converts the model in `model_folder` to Core ML in `folder`, inside a worker process.

    Returns each file's size and hash by path, and the checks. The converting code is imported only
    here, so that the parent process need not load torch.
    """
    from weightship.targets.coreml.conversion.building import build_bundle

    return build_bundle(settings, model_folder, folder, clips)


def _description(settings: CoreML) -> Change:
    """Returns the sentence "Converted to Core ML in ...", for the release's list of changes."""
    windows = ", ".join(f"{seconds:g} s" for seconds in sorted(set(settings.windows)))
    return action(
        "Converted",
        "convert",
        f"to Core ML in {settings.precision}, for {settings.minimum_target} and later, "
        f"taking audio of up to {windows}.",
    )
