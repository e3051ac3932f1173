"""Compares the prompts and stop tokens of an exported chat model with the saved model's."""

from collections.abc import Sequence

from weightship.checks.task_answers import check_answers
from weightship.errors import CheckFailed
from weightship.model_tasks.chats import Chat
from weightship.model_tasks.text_generation import UNDATED, Prompt
from weightship.release.manifest import Check


def check_prompts(
    label: str,
    runtime: str,
    examples: Sequence[Chat | str],
    expected: Sequence[Prompt],
    found: Sequence[Prompt],
) -> Check:
    """Checks that an export gives each example the `expected` ids, and keeps every stop token.

    `label` is the export's folder, and `runtime` the library that made the prompts in `found`.
    Raises CheckFailed otherwise.
    """
    if lost := expected[0].stops - found[0].stops:
        raise CheckFailed(f"In {runtime}, {label}/ does not stop at the ids {sorted(lost)}.")
    fault = f"In {runtime}, {label}/ does not prompt the model as the saved tokenizer does"
    return check_answers(f"{label} prompts and stops", fault, UNDATED, examples, expected, found)
