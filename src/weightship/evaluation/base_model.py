"""Finds the base model with which a release is compared while no release is live.

It is the base that the run opened or, for a full fine-tune, the one that the checkpoint's card
names. Nobody asked for the second, so whatever is wrong with it gives a note and no failure. It is
no input of the run, and so changes no release.
"""

import logging
from dataclasses import dataclass, replace

from weightship.checkpoints.base import open_base_without_weights
from weightship.checkpoints.card import base_in_card
from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import CONFIG
from weightship.checkpoints.inputs import Inputs
from weightship.errors import Error, first_line
from weightship.evaluation.candidates import Candidate
from weightship.recipe.privacy import public_location
from weightship.recipe.settings import Recipe
from weightship.storage.text import digest_of

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NoBase:
    """Says why a release cannot be compared with a base.

    Attributes:
        why: Completes the sentence "No release is live, and".
        is_out_of_reach: The base is known, and may be opened at another time.
    """

    why: str = "there is no base of its kind"
    is_out_of_reach: bool = False

    @property
    def note(self) -> str:
        """The sentence for the evaluation's notes."""
        return f"No release is live, and {self.why}."


def find_base(recipe: Recipe, inputs: Inputs, release: Candidate) -> Candidate | NoBase:
    """Returns the base model as a baseline for `release`, or says why there is none.

    No weights are downloaded.
    """
    assert release.manifest is not None
    if release.manifest.model is None or inputs.checkpoint is None:
        return NoBase()
    base = inputs.base
    if base and (base.commit or base.weights.tensors):
        # For a Hub model, the recipe's own reference is used, since that includes the revision.
        location = recipe.base if recipe.base and base.commit else base.label
        is_alike = _has_head_of(base, release, recipe)
        return _as_candidate(base, location, release, recipe) if is_alike else NoBase()
    try:
        return _base_from_card(recipe, inputs.checkpoint, release)
    except Error as error:
        _log.info("Cannot open the base that the card names: %s", first_line(error))
        return NoBase("the base that the checkpoint's card names cannot be opened", True)


def base_digest(base: Checkpoint) -> str:
    """Returns a digest that identifies a base model: by its Hub commit, or else by its files."""
    files = (*base.weights.files, *base.files.values())
    return digest_of(base.commit or [file.fingerprint for file in files])[:16]


def _base_from_card(
    recipe: Recipe, checkpoint: Checkpoint, release: Candidate
) -> Candidate | NoBase:
    """Returns the base that the checkpoint's card names, or says why it is no baseline.

    Raises one of weightship's errors if the base cannot be opened.
    """
    if (name := base_in_card(checkpoint)) is None:
        return NoBase("no one base is known: the recipe's `base` can name it")
    base = open_base_without_weights(name, checkpoint)
    location = f"hf://{base.label}@{base.commit}" if base.commit else base.label
    candidate = replace(_as_candidate(base, location, release, recipe), is_from_card=True)
    about = f"the base `{candidate.name}`"
    if CONFIG not in base.files or not _has_head_of(base, release, recipe):
        return NoBase(f"{about} is another kind of model")
    if not _is_judged_by_task(release, recipe) and not _has_classes_of(base, release):
        return NoBase(f"{about} has other classes")
    has_code = (base.json(CONFIG) or {}).get("auto_map") or any(".py" in n for n in base.files)
    if has_code and recipe.evaluate and recipe.evaluate.command:
        return NoBase(f"{about} has code of its own, which evaluate.command might run")
    return candidate


def _as_candidate(base: Checkpoint, location: str, release: Candidate, recipe: Recipe) -> Candidate:
    """Returns a base as a model to score on the task of `release`."""
    assert release.manifest and release.manifest.model
    name, task = public_location(base.label, recipe), release.manifest.model.task
    return Candidate(f"the base {base.label}", name, location, base=base, task=task)


def _is_judged_by_task(release: Candidate, recipe: Recipe) -> bool:
    """Tells whether any base that suits the release's task will do, whatever its class.

    sentence-transformers embeds with a plain encoder by pooling its states. No weight of that is
    random, so it is what a user has without training, and a fair floor. A command might instead
    give such a base a random head.
    """
    assert release.manifest and release.manifest.model and recipe.evaluate
    return release.manifest.model.library == "sentence-transformers" and not recipe.evaluate.command


def _has_head_of(base: Checkpoint, release: Candidate, recipe: Recipe) -> bool:
    """Tells whether a base's class can answer as the release's does.

    A new classifier's base, for example, has no classification head.
    """
    assert release.manifest and release.manifest.model
    own = release.manifest.model.architecture
    classes = (base.json(CONFIG) or {}).get("architectures") or [own]
    is_same = isinstance(classes, list) and str(classes[0]).lower() == own.lower()
    return is_same or _is_judged_by_task(release, recipe)


def _has_classes_of(base: Checkpoint, release: Candidate) -> bool:
    """Tells whether the release has each of the base's classes, or neither model names any.

    Otherwise labels that are numbers would mean other things to the base.
    """
    theirs, own = (_class_names(each) for each in (base, release.open()))
    return theirs <= own if theirs else not own


def _class_names(model: Checkpoint) -> set[str]:
    """Returns the names in a model's `id2label`, in lower case."""
    names = (model.json(CONFIG) or {}).get("id2label")
    return {str(name).casefold() for name in names.values()} if isinstance(names, dict) else set()
