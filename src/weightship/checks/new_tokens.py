"""Checks that the release can read the tokens that the recipe adds.

The other checks compare with the source, and so use only the tokens that it knows. They would pass
a release in which the wrong tensor grew, or in which a second table of tokens did not.
"""

from typing import Any

from weightship.checks.loaded_models import SourceAndRelease, main_inputs, probe_token_ids
from weightship.checks.probed_part import probed_part, run_until
from weightship.errors import CheckFailed
from weightship.model.plan import NEW_ROWS, Plan
from weightship.release.manifest import Check, passed

NAME = "new tokens"


def check(plan: Plan, pair: SourceAndRelease, tokenizer: Any) -> list[Check]:
    """Has the release embed the last id of its `tokenizer`, and raises CheckFailed if it cannot.

    The pass ends at the first linear layer. The result is empty if the recipe adds no rows, or the
    model reads no text.
    """
    if not any(NEW_ROWS in causes for causes in plan.causes.values()):
        return []
    model = pair.release.get_submodule(probed_part(pair.source, pair.source_vocab_size))
    if model.main_input_name != "input_ids":
        return []
    ids = probe_token_ids(pair.source, pair.text_ids, pair.source_vocab_size)
    ids[0, 0] = last = max(tokenizer.get_vocab().values())
    try:
        run_until(model, main_inputs(model, ids), model)
    except IndexError as error:
        token = tokenizer.convert_ids_to_tokens(last)
        raise CheckFailed(f"The release has no row for its token {token!r}, id {last}.") from error
    return [passed(NAME, f"the release embeds the tokenizer's last id, {last}")]
