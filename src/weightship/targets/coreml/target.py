"""The Core ML target: converts the saved model, or derives a CTC-only bundle from a hybrid one."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import ClassVar, Final

from weightship.changes import Change
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training.origin import Origin
from weightship.model.plan import Plan
from weightship.model_tasks import speech_recognition
from weightship.processes.isolated import run_isolated
from weightship.recipe.settings import Loading
from weightship.recipe.targets import CoreML
from weightship.release.lineage import EarlierReleases
from weightship.release.manifest import Check, Need, not_run
from weightship.storage.files import File
from weightship.storage.locate import files_at
from weightship.targets.coreml.bundle import VALUES_CHECK
from weightship.targets.target import Reference, SavedModel, Target, Written

_RUNTIME: Final = "Core ML"


@dataclass(frozen=True)
class CoreMLTarget(Target):
    """Exports a CTC-only Core ML bundle.

    With `coreml.convert` it is made from the saved model. With `coreml.source` it is derived from
    an existing bundle, and the release needs no checkpoint.
    """

    settings: CoreML
    name: ClassVar[str] = "coreml"
    title: ClassVar[str] = "derive-CoreML-CTC"
    libraries: ClassVar[tuple[str, ...]] = ("coremltools",)

    @property
    def tasks(self) -> tuple[str, ...] | None:  # type: ignore[override]
        """Speech recognition for a conversion. A derived bundle does not use the checkpoint."""
        return (speech_recognition.NAME,) if self.settings.convert else None

    @classmethod
    def missing_runtimes(cls) -> list[str]:
        """Returns `["Core ML"]` as a runtime that the checks lack here, or [] on a Mac."""
        return [] if sys.platform == "darwin" else [_RUNTIME]

    def inputs(self) -> list[File]:
        """Opens the files named by `coreml.source`, `coreml.vocabulary` and `coreml.audio`."""
        paths = (self.settings.source, self.settings.vocabulary, *self.settings.audio)
        return [file for path in paths if path for file in files_at(path)]

    def required_checks(self) -> tuple[str, ...]:
        """Returns a requirement, "coreml-transcript:NAME", for each sound file in `coreml.audio`.

        An existing release that was not checked on those files is not up to date.
        """
        names = {PurePosixPath(path).name for path in self.settings.audio}
        return tuple(f"coreml-transcript:{name}" for name in sorted(names))

    def describe(self, plan: Plan | None) -> tuple[Change, ...]:
        """Returns sentences on what the Core ML export will do, before anything is written.

        With `coreml.convert` it will convert the model in `plan`. With `coreml.source` it will copy
        an existing Core ML model without some of its outputs; `plan` is then unused, and is None if
        the recipe has no checkpoint. Raises InputError if the model or the source is unsuitable.
        """
        if self.settings.convert:
            from weightship.targets.coreml.conversion.convert import plan_conversion

            return plan_conversion(self.settings, plan.architecture if plan else None)
        from weightship.targets.coreml.derivation_plan import plan_derivation

        return plan_derivation(self.settings).changes

    def write(self, model: SavedModel | None, folder: Path) -> Written:
        """Writes and checks the Core ML packages in `folder`, and returns file hashes and checks.

        It converts the saved `model`, or else copies the recipe's `coreml.source` without some
        outputs, in which case `model` may be None. The graphs are run with NumPy, and on a Mac with
        Core ML too. If neither could run them, the returned checks hold the release back.
        """

        def with_need(check: Check) -> Check:
            """Returns `check`, marked to hold the release back if nothing has run the graph.

            Only the skipped NumPy check of the encoder's values is marked, and only if Core ML did
            not run the graph either.
            """
            # A graph that neither of the two has run holds the release.
            if check.name == VALUES_CHECK and "passed" not in (check.status, on_apple.status):
                return not_run(check.name, check.detail, Need(runtime=_RUNTIME))
            return check

        written = self._write_bundle(model, folder)
        on_apple = self._check_on_apple_runtime(folder)
        return replace(written, checks=(*map(with_need, written.checks), on_apple))

    def check(self, folder: Path, reference: Reference | None) -> tuple[Check, ...]:
        """Checks that a converted bundle transcribes as the saved model does, from its own files.

        `write` has run the other checks, which are all that a derived bundle has.
        """
        if not (reference and self.settings.convert):
            return ()
        from weightship.targets.coreml.conversion.transcription import check_transcription

        return (check_transcription(self.settings, folder, reference),)

    def _write_bundle(self, model: SavedModel | None, folder: Path) -> Written:
        """Writes the Core ML packages into `folder`, and checks them without Apple's runtime.

        With `coreml.convert` it converts the saved `model`. Otherwise it copies `coreml.source`
        without the outputs in `coreml.drop_outputs`. Returns the files' hashes and the checks.
        """
        if model and self.settings.convert:
            from weightship.targets.coreml.conversion.convert import convert_saved_model

            return convert_saved_model(self.settings, model.folder, folder)
        from weightship.targets.coreml.derivation import derive
        from weightship.targets.coreml.derivation_plan import plan_derivation

        return derive(plan_derivation(self.settings), folder)

    def _check_on_apple_runtime(self, folder: Path) -> Check:
        """Checks that Core ML compiles and runs the .mlpackages in `folder`, in a worker process.

        The check is "not run" unless this is a Mac. A preprocessor that was only copied from
        `coreml.source` is left out.
        """
        from weightship.targets.coreml.apple_runtime import check_on_apple_runtime
        from weightship.targets.coreml.package import read_package
        from weightship.targets.coreml.toolkit import OTHER_FRAMEWORKS

        copied = None if self.settings.convert else self.settings.files.preprocessor
        ours = [read_package(p) for p in sorted(folder.glob("*.mlpackage")) if p.name != copied]
        if sys.platform != "darwin":  # No runtime, so nothing that could crash this process.
            return check_on_apple_runtime(ours)
        return run_isolated(check_on_apple_runtime, ours, without=OTHER_FRAMEWORKS)


def bundle_inputs(settings: CoreML) -> Inputs:
    """Opens the inputs of a release that has no checkpoint, only the Core ML model `coreml.source`.

    The source stands in for the checkpoint as the release's origin: its location, name and time.
    """
    assert settings.source is not None
    files = tuple(CoreMLTarget(settings).inputs())
    origin = Origin(
        location=settings.source,
        name=PurePosixPath(settings.source).name.removesuffix(".mlpackage"),
        written_at=max((file.written_at for file in files), default=0.0),
    )
    return Inputs(origin=origin, settings=Loading(), lineage=EarlierReleases(), others=files)
