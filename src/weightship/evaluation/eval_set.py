"""What a recipe's models are scored on, and the digests under which scores are reused."""

from weightship.datasets.opening import HELD_OUT, open_dataset
from weightship.errors import InputError
from weightship.evaluation import command
from weightship.evaluation.metrics.registry import check_dataset, linked_files
from weightship.evaluation.variables import Variables, unexpanded_in_errors, variables_in
from weightship.opaque import Opaque
from weightship.recipe.evaluation import ONLY_A_FILE_NAMES_A_COMMAND, Evaluate
from weightship.recipe.model import Recipe
from weightship.release import id_cache
from weightship.storage.files import File
from weightship.storage.text import digest_of

# Fixed, so that the digests in releases of every version say whether their data is the same.
_DIGEST_VERSION = 2
_LARGE_BYTES = 16 << 20


class EvalSet(Opaque):
    """A recipe's `evaluate`, opened.

    Attributes:
        dataset_key: Changes with the data, and with the settings of the built-in scores.
        command_key: Changes with the command, and with the files that it names.
        dataset_digest: Of the data alone.
        command_digest: Of the command as it is written, and its files. A new `${KEY}` keeps it.
        variables: Those of `evaluate`, whose values no message or record may hold.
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
        return digest_of([self.dataset_key, self.command_key])[:16]


def eval_set_of(recipe: Recipe) -> EvalSet:
    """Refuses data or a command that cannot work. Imports no torch."""
    variables = variables_in(recipe.written.get("evaluate"))
    with unexpanded_in_errors(variables):
        return _opened(recipe, variables)


def _opened(recipe: Recipe, variables: Variables) -> EvalSet:
    settings, dataset, dataset_key, command_key = recipe.evaluate, None, None, None
    dataset_digest, command_digest = None, None
    assert settings is not None
    if settings.command:
        if not recipe.is_from_a_file:
            raise InputError(ONLY_A_FILE_NAMES_A_COMMAND)
        command.check_program(settings, recipe.folder)
        named = [_content_digest(file) for file in command.named_files(settings, recipe.folder)]
        command_key = digest_of([_DIGEST_VERSION, settings.command, settings.metrics, named])[:16]
        command_digest = digest_of([recipe.written["evaluate"]["command"], named])[:16]
    if settings.dataset:
        if not recipe.checkpoint:
            raise InputError("evaluate.dataset needs a checkpoint. For a bundle, name a command.")
        dataset = open_dataset(settings.dataset, HELD_OUT)
        check_dataset(dataset)
        data = [_content_digest(dataset), *map(_content_digest, linked_files(dataset))]
        dataset_key = digest_of([_DIGEST_VERSION, data, settings.max_length, settings.prompts])[:16]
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


def _content_digest(file: File) -> str:
    """By content, so that a copy is the same data. A large file is read once, not every night."""
    if file.size < _LARGE_BYTES:
        return file.sha256()
    key = digest_of(["content", file.label, file.fingerprint])
    if (digest := id_cache.recall(key)) is None:
        id_cache.remember(key, digest := file.sha256())
    return digest
