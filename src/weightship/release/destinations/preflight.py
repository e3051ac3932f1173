"""Refuses, before any work, an output or a `latest` that cannot work."""

import os
from pathlib import Path

from weightship.checkpoints.inputs import Inputs
from weightship.errors import InputError, listed
from weightship.recipe.publishing import Publishing
from weightship.release.destinations.store import store_for
from weightship.release.output import latest_link
from weightship.storage.paths import resolve_links


def check_inputs(recipe: Publishing, inputs: Inputs) -> None:
    """Raises InputError if an input overlaps the output, or has a name that is not UTF-8."""
    _check_utf8([inputs.origin.location, *_recorded_names(inputs)])
    for source in [found.label for found in inputs.by_role().values()] or [inputs.origin.location]:
        if source.startswith("/") != recipe.output.startswith("/"):
            continue
        # Two URLs are both resolved under the working folder, so they compare as paths do.
        output, folder = Path(recipe.output).resolve(), Path(source).resolve()
        if output.is_relative_to(folder) or folder.is_relative_to(output):
            raise InputError(
                f"The output {recipe.output} overlaps the input {source}, and inputs are never "
                "written to.\nChoose an output outside it."
            )


def check_output(recipe: Publishing, template: str) -> None:
    """Raises InputError if the output cannot take a release, or overlaps the recipe's `latest`.

    Args:
        template: The output with all but `{id}` filled in.
    """
    link = latest_link(recipe)
    _check_utf8([template, link or ""])
    if link:
        check_latest_is_apart(template, link)
    store_for(template).check_output(template)


def check_latest_is_apart(output: str, link: str) -> None:
    """Raises InputError if the `latest` path `link` is `output`, is inside it or contains it."""
    # The link itself is not resolved, since it leads to the output as a rule.
    above, last = os.path.split(link)
    real_link = f"{resolve_links(above).rstrip('/')}/{last}"
    for folder, name in ((output, link), (resolve_links(output), real_link)):
        if f"{name}/".startswith(f"{folder}/") or folder.startswith(f"{name}/"):
            raise InputError(
                f"latest ({link}) is the output ({output}), or lies inside or above it.\n"
                "Put them side by side, as in releases/{id} and releases/latest."
            )


def _recorded_names(inputs: Inputs) -> list[str]:
    """Returns the paths of all the input files, any of which a release may have to record."""
    found = inputs.by_role().values()
    return [
        *(f"{each.label}/{name}" for each in found for name in each.files),
        *(file.label for each in found for file in each.weight_files),
        *(file.label for file in inputs.others),
    ]


def _check_utf8(names: list[str]) -> None:
    """Raises InputError, listing them, if any of the names cannot be encoded as UTF-8."""
    if wrong := [name for name in names if name != name.encode(errors="replace").decode()]:
        shown = (os.fsencode(name).decode(errors="backslashreplace") for name in wrong)
        raise InputError(
            f"These names are not UTF-8, so no release can record them:{listed(shown)}\n"
            "Rename them, or leave a file behind with files.ignore."
        )
