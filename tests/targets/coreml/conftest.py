import contextlib
import shutil

import pytest

from weightship import tasks
from weightship.recipe.loading import from_arguments
from weightship.recipe.targets import CoreML
from weightship.targets.coreml.target import CoreMLTarget


@pytest.fixture(scope="session")
def pristine_bundle(tmp_path_factory):
    from tests.targets.coreml.packages import save_bundle

    return save_bundle(tmp_path_factory.mktemp("bundle"), tmp_path_factory.mktemp("parts"))


@pytest.fixture
def bundle(pristine_bundle, tmp_path):
    return shutil.copytree(pristine_bundle, tmp_path / "hybrid bündle")


@pytest.fixture
def encoder(bundle):
    return bundle / "Encoder.mlpackage"


@pytest.fixture
def plan():
    """Plans a derivation, as the flow does before it writes anything."""

    def run(source, **settings):
        coreml = from_arguments(CoreML, {"source": source, **settings}, "coreml")
        return CoreMLTarget(coreml).describe(None)

    return run


@pytest.fixture
def derive(tmp_path_factory):
    """Runs the task alone, into a new staging folder."""

    def run(source, **settings):
        staged = stack.enter_context(tasks.staging(tmp_path_factory.mktemp("staging") / "out"))
        return tasks.derive_coreml_ctc(staged, {"source": source, **settings})

    with contextlib.ExitStack() as stack:
        yield run
