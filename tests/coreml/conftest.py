import shutil

import pytest

from weightship.recipe.loading import load_recipe
from weightship.release.manifest import Manifest, Origin
from weightship.release.staged import Staged
from weightship.steps.derive_coreml_ctc import derive_coreml_ctc, plan_coreml_ctc


@pytest.fixture(scope="session")
def pristine_bundle(tmp_path_factory):
    from coreml.packages import save_bundle

    return save_bundle(tmp_path_factory.mktemp("bundle"), tmp_path_factory.mktemp("parts"))


@pytest.fixture
def bundle(pristine_bundle, tmp_path):
    return shutil.copytree(pristine_bundle, tmp_path / "hybrid bündle")


@pytest.fixture
def encoder(bundle):
    return bundle / "Encoder.mlpackage"


def _recipe(source, settings):
    return load_recipe({"coreml": {"source": source, **settings}, "output": "unused"})


@pytest.fixture
def plan():
    """Plans a derivation, as the flow does before it writes anything."""
    return lambda source, **settings: plan_coreml_ctc(_recipe(source, settings), None)


@pytest.fixture
def derive(tmp_path_factory):
    """Runs the step alone, into a new staging folder."""

    def run(source, **settings):
        manifest = Manifest(name="test", origin=Origin(location="", name=""), recipe={})
        staged = Staged(tmp_path_factory.mktemp("staging"), manifest)
        return derive_coreml_ctc(_recipe(source, settings), staged)

    return run
