"""measure-dataset: the recipe's dataset in the released tokenizer's tokens, for the report."""

from weightship.datasets.conversations import open_dataset, read_conversations
from weightship.datasets.tokenizer import open_tokenizer
from weightship.recipe.model import Recipe
from weightship.release.staged import Staged


def check_dataset(recipe: Recipe) -> None:
    """Refuses a dataset that is missing or has no usable record. It reads up to the first."""
    if recipe.dataset:
        read_conversations(open_dataset(recipe.dataset))


def measure_dataset(recipe: Recipe, staged: Staged) -> Staged:
    from weightship.datasets.statistics import measure

    if not recipe.dataset:
        return staged
    tokenizer = open_tokenizer(str(staged.folder), trust_remote_code=recipe.trust_remote_code)
    added = (*recipe.vocab.add_tokens, *recipe.vocab.add_special_tokens)
    file = open_dataset(recipe.dataset)
    # The name alone: release.json travels, and its recipe keeps `${NAME}` unexpanded.
    figures = measure(file, tokenizer, added_tokens=added) | {"dataset": file.name}
    return staged.recording(dataset=figures)
