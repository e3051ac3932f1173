"""Keeps this machine's paths, and the values of `${NAME}`, out of what a release records."""

import re
from dataclasses import replace

from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training.order import training_id
from weightship.recipe.privacy import public_location, public_settings, reveals_a_variable
from weightship.recipe.publishing import Publishing
from weightship.release.manifest import Manifest

# Matches the folders of an absolute path. Text in backticks, a token or a relative name, is kept.
_FOLDERS_IN_PROSE = re.compile(r"(`[^`]*`)|(?<![\w.}:/-])/(?:[^\s/]+/)+")


def without_private_paths(manifest: Manifest, recipe: Publishing, inputs: Inputs) -> Manifest:
    """Returns a copy of `manifest` without this machine's paths or environment variables' values.

    The variables are those that the recipe uses as `${NAME}`. The locations of inputs are rewritten
    for publication, also within the descriptions of changes and checks. Any other absolute path in
    a description is cut to its last part, unless it is in backticks. The recorded settings are
    cleaned too, and the path of `latest` is dropped if it reveals a variable.
    """
    locations = {record.location for record in manifest.inputs}
    locations |= {file.label for file in inputs.files()} | {manifest.origin.location}
    known = re.compile("|".join(map(re.escape, sorted(locations, key=len, reverse=True))))

    def prose(sentence: str) -> str:
        """Returns `sentence` with input locations and absolute paths shortened for publication."""
        sentence = known.sub(lambda found: public_location(found[0], recipe), sentence)
        return _FOLDERS_IN_PROSE.sub(lambda found: found[1] or "", sentence)

    origin = manifest.origin
    # `{checkpoint}` puts the name into the release's own path, by which `keep` knows it.
    name = origin.name if "{checkpoint}" in recipe.output else public_location(origin.name, recipe)
    location = public_location(origin.location, recipe)
    dataset = manifest.dataset
    return manifest.model_copy(
        update={
            "origin": replace(origin, location=location, name=name, training=training_id(origin)),
            "recipe": public_settings(manifest.recipe, "", recipe),
            "latest": None if reveals_a_variable(manifest.latest, recipe) else manifest.latest,
            "inputs": tuple(
                record.model_copy(update={"location": public_location(record.location, recipe)})
                for record in manifest.inputs
            ),
            "changes": tuple(map(prose, manifest.changes)),
            "checks": tuple(
                check.model_copy(
                    update={
                        "detail": prose(check.detail),
                        "claim": check.claim and prose(check.claim),
                    }
                )
                for check in manifest.checks
            ),
            "dataset": dataset
            and dataset | {"dataset": public_location(dataset["dataset"], recipe)},
        }
    )
