"""Opens what a recipe's models are scored on, and makes the digests by which scores are reused."""

import itertools
from typing import Any

from weightship.datasets.opening import HELD_OUT_SPLITS, open_dataset
from weightship.datasets.pictures import open_picture_folder
from weightship.errors import InputError
from weightship.evaluation import command
from weightship.evaluation.metric_choice import check_dataset, linked_files
from weightship.opaque import Opaque
from weightship.recipe.commands import only_a_file_names
from weightship.recipe.publishing import Evaluate
from weightship.recipe.settings import Recipe
from weightship.recipe.variables import Variables, hiding_values_in_errors, variables_in
from weightship.release import id_cache
from weightship.storage.files import File
from weightship.storage.locate import locate
from weightship.storage.text import digest_of

# Fixed, so that the digests in releases of every version say whether their data is the same.
_DIGEST_VERSION = 2
_LARGE_BYTES = 16 << 20


class EvalSet(Opaque):
    """A recipe's `evaluate`, checked and opened: a held-out dataset, a command, or both.

    A key tells whether a stored result can be reused. A digest changes less often, and tells
    whether the score of an earlier release is comparable. Each is None if its dataset or command is
    absent.

    Attributes:
        settings: The recipe's `evaluate`.
        dataset: The held-out file.
        dataset_key: Changes with the data, the settings of the built-in scores, and `task`.
        command_key: Changes with the command, its `metrics`, and the files that it names.
        dataset_digest: Changes with the data alone: the file, the recipe's `columns`, and the files
            that the records name.
        command_digest: Changes with the command as it is written, and with its files. A new value
            of a `${KEY}` leaves it as it is.
        variables: The variables that `evaluate` uses, whose values no message or record may hold.
    """

    settings: Evaluate
    dataset: File | None
    dataset_key: str | None
    command_key: str | None
    dataset_digest: str | None
    command_digest: str | None
    variables: Variables

    @property
    def digest(self) -> str:
        """The eval set's id in stored records: a hash of its dataset, command and settings."""
        return digest_of([self.dataset_key, self.command_key])[:16]


def eval_set_of(recipe: Recipe) -> EvalSet:
    """Checks and opens the recipe's `evaluate`: its held-out dataset, its command, or both.

    It imports no torch. Raises InputError if the dataset or the command cannot work. The error
    shows the recipe's variables as `${NAME}`, and not their values.
    """
    variables = variables_in(recipe.written.get("evaluate"))
    with hiding_values_in_errors(variables):
        return _open_eval_set(recipe, variables)


def _open_eval_set(recipe: Recipe, variables: Variables) -> EvalSet:
    """Checks the command and opens the dataset of the recipe's `evaluate`, and hashes both.

    The hashes later tell whether stored scores can be reused, or compared with new ones. Raises
    InputError if the command or the dataset cannot work.
    """
    settings, dataset, dataset_key, command_key = recipe.evaluate, None, None, None
    dataset_digest, command_digest = None, None
    assert settings is not None
    if settings.command:
        if not recipe.is_from_a_file:
            raise InputError(only_a_file_names("evaluate"))
        command.check_program(settings, recipe.folder)
        named = [_content_digest(file) for file in command.named_files(settings, recipe.folder)]
        command_key = digest_of([_DIGEST_VERSION, settings.command, settings.metrics, named])[:16]
        command_digest = digest_of([recipe.written["evaluate"]["command"], named])[:16]
    if settings.dataset:
        if not recipe.checkpoint:
            raise InputError("evaluate.dataset needs a checkpoint. For a bundle, name a command.")
        dataset = _open_held_out(settings.dataset)
        check_dataset(dataset, settings.columns)
        data: list[Any] = [
            *map(
                _content_digest, itertools.chain([dataset], linked_files(dataset, settings.columns))
            ),
            # Other columns of one file are other data.
            *sorted(settings.columns.items()),
        ]
        method = [settings.max_length, settings.prompts, *filter(None, [recipe.task])]
        dataset_key = digest_of([_DIGEST_VERSION, data, *method])[:16]
        dataset_digest = digest_of(data)[:16]
    return EvalSet(
        settings=settings,
        dataset=dataset,
        dataset_key=dataset_key,
        command_key=command_key,
        dataset_digest=dataset_digest,
        command_digest=command_digest,
        variables=variables,
    )


def _open_held_out(path: str) -> File:
    """Opens a dataset: a file, a folder that `save_to_disk` wrote, or a folder of pictures."""
    location = locate(path)
    pictures = open_picture_folder(location.folder) if location.file is None else None
    return pictures or open_dataset(path, HELD_OUT_SPLITS)


def _content_digest(file: File) -> str:
    """Returns a file's SHA-256, so that a copy of the file counts as the same data.

    A large file's digest is cached by its location and fingerprint, so that it is read once and not
    on every run.
    """
    if file.size < _LARGE_BYTES:
        return file.sha256()
    key = digest_of(["content", file.label, file.fingerprint])
    if (digest := id_cache.recall(key)) is None:
        id_cache.remember(key, digest := file.sha256())
    return digest
