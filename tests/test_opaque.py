"""The values that tasks pass to each other take only the fields that they declare."""

import pickle

import pytest

from weightship import tasks
from weightship.release.staged import Staged


@pytest.fixture
def staged(tmp_path):
    with tasks.staging(tmp_path / "release") as staged:
        yield staged


def test_replace_refuses_a_misspelt_field(staged):
    with pytest.raises(TypeError, match="no field verifed"):
        staged.replace(verifed=None)


def test_settings_and_records_refuse_a_misspelt_field_too(staged):
    with pytest.raises(TypeError, match="no field promot"):
        staged.recipe.model_copy(update={"promot": False})
    with pytest.raises(TypeError, match="no field trail"):
        staged.with_manifest_fields(trail=True)


def test_the_constructor_refuses_a_misspelt_or_missing_field(staged):
    given = {"recipe": staged.recipe, "destination": staged.destination}
    given |= {"running_exports": staged.running_exports, "stopwatch": staged.stopwatch}
    with pytest.raises(TypeError, match="needs a value for manifest"):
        Staged(**given)
    with pytest.raises(TypeError, match="no field cachekey"):
        Staged(**given, manifest=staged.manifest, cachekey="a")


def test_a_copy_keeps_the_other_fields_and_cannot_be_changed(staged):
    copy = pickle.loads(pickle.dumps(staged.replace(cache_key="a").replace(identity=("b",))))
    assert (copy.cache_key, copy.identity, copy.manifest) == ("a", ("b",), staged.manifest)
    with pytest.raises(AttributeError):
        del copy.cache_key
