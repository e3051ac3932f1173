import functools

import pytest
import task_models

from tests.targets.onnx import kit


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Returns a task's tiny model and its release with onnx/, each made once."""
    home = tmp_path_factory.mktemp("onnx")

    @functools.cache
    def make(task):
        checkpoint = task_models.SAVE[task](home / task)
        return checkpoint, kit.release(checkpoint)

    return make
