"""Gives save-serving a head start. Whatever goes wrong here is left for the steps to report."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from weightship.checkpoints.inputs import Inputs
from weightship.model.library_loading import are_libraries_loaded
from weightship.recipe.model import Recipe
from weightship.release.destination import output_template, root_of
from weightship.release.workspace import has_workspaces, workspace
from weightship.steps.open_inputs import open_inputs
from weightship.steps.pick_checkpoint import Pick
from weightship.steps.publish import was_released
from weightship.steps.save_serving import is_read_again
from weightship.storage.locate import is_url, paths_only

if TYPE_CHECKING:
    from weightship.serving.head_start import HeadStart


@contextlib.contextmanager
def begin_serving(
    recipe: Recipe, inputs: Inputs, workspace_folder: Path
) -> Iterator["HeadStart | None"]:
    """A head start, where one may pay: it ends with the block, unless save-serving takes it."""
    ahead = None
    with contextlib.ExitStack() as stack:
        if inputs.checkpoint and not recipe.cluster and not are_libraries_loaded():
            from weightship.serving.guess import guess_shards
            from weightship.serving.head_start import head_start

            with contextlib.suppress(Exception):  # The inputs are unchecked; any kind may come.
                if shards := guess_shards(recipe, inputs):
                    begun = head_start(shards, workspace_folder, is_read_again(recipe))
                    ahead = stack.enter_context(begun)
        yield ahead


@contextlib.contextmanager
def begin_before_the_flow(recipe: Recipe) -> Iterator["HeadStart | None"]:
    """The same, sooner, so that Prefect loads meanwhile too. It neither downloads nor waits."""
    ahead, stack = None, contextlib.ExitStack()
    with contextlib.closing(stack):  # The run's own errors are not the workspace's to explain.
        if len(recipe.checkpoint) == 1 and not is_url(recipe.output):
            with contextlib.suppress(Exception), paths_only():
                inputs = open_inputs(recipe, Pick(recipe.checkpoint[0]))
                root = root_of(output_template(recipe, inputs.origin))
                # Another run may be making this very release, and the disk may not hold two.
                if not was_released(recipe, inputs) and not has_workspaces(root):
                    folder = stack.enter_context(workspace(root, uuid.uuid4().hex))
                    ahead = stack.enter_context(begin_serving(recipe, inputs, folder))
        yield ahead
