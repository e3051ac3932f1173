"""measure-dataset: the recipe's dataset in the released tokenizer's tokens, for the report."""

from weightship.datasets.opening import open_dataset
from weightship.datasets.tokenizer import open_tokenizer
from weightship.model.libraries import torch_lock
from weightship.recipe.model import Vocab
from weightship.release.staged import Staged
from weightship.storage.locate import locate
from weightship.tasks._step import step


@step("measure-dataset")
@torch_lock()
def measure_dataset(staged: Staged, dataset: str, vocab: Vocab) -> Staged:
    """Counts the dataset's tokens, and how often each added token occurs."""
    from weightship.datasets.statistics import measure

    assert staged.inputs is not None
    is_trusted = staged.inputs.settings.trust_remote_code
    tokenizer = open_tokenizer(str(staged.folder), trust_remote_code=is_trusted)
    file, added = open_dataset(dataset), (*vocab.add_tokens, *vocab.add_special_tokens)
    # The name alone: release.json travels, and its recipe keeps `${NAME}` unexpanded.
    figures = measure(file, tokenizer, added_tokens=added) | {"dataset": file.name}
    return staged.recording(dataset=figures).adding(required_checks=[required_check_of(dataset)])


def required_check_of(dataset: str) -> str:
    return f"dataset {locate(dataset).open().sha256()[:12]}"
