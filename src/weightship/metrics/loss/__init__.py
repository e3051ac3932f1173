"""Scores a language model by its loss on the held-out responses, and by its chance of stopping.

`scoring` runs the model; start there. `passages` finds the responses' tokens under a chat template,
and the text that the template leaves out. `stopping` works out the chance that `generate` stops.
`logits` runs a batch, for these and for `metrics.tool_calls`, whose shares join the scorecard.
`comparison` compares two models whose tokenizers or templates may differ, and needs no torch.
"""

from typing import Any

from weightship.datasets.conversations import Conversation, to_conversation
from weightship.datasets.layouts import RECORD_KEYS
from weightship.datasets.messages import ASSISTANT
from weightship.datasets.texts import Texts
from weightship.metrics.loss.comparison import LOSS, compare_losses
from weightship.metrics.metric import Examples, Metric, RecordFormat, first_text
from weightship.model.model import Model
from weightship.recipe.publishing import Evaluate
from weightship.release.scores import Scorecard

_UNWANTED_IF_FALSE = ("label", "kto_tag")


def _read_example(record: Any) -> Conversation | str | None:
    """Reads a held-out record as a conversation or, if it has no chat field, as its plain `text`.

    Returns None if it is neither, or if the conversation has no turn by the assistant.
    """
    if isinstance(record, dict) and not any(record.get(key) is not None for key in RECORD_KEYS):
        return first_text(record, ("text",)) or None
    found = to_conversation(0, dict(record) if isinstance(record, dict) else record)
    if not isinstance(found, Conversation):
        return None
    return found if any(turn["role"] == ASSISTANT for turn in found.messages) else None


def _is_unwanted(record: Any) -> bool:
    """Tells whether a record is undesirable in KTO data: its `label` or `kto_tag` is false."""
    return isinstance(record, dict) and any(
        str(record.get(key)).strip().lower() == "false" for key in _UNWANTED_IF_FALSE
    )


def _score(
    module: Any, model: Model, examples: Examples[Conversation | str], settings: Evaluate
) -> Scorecard:
    """Scores a language model by its loss on `examples`, and by its chance of ending a response.

    It only calls `scoring.score_language_model`, which is imported late because it needs torch.
    """
    from weightship.metrics.loss.scoring import score_language_model

    return score_language_model(module, model, examples, settings)


METRIC = Metric(
    name=LOSS,
    records=RecordFormat(
        description="chats, prompts with completions, preference pairs, or a `text`",
        columns=("text", *_UNWANTED_IF_FALSE),
        read=_read_example,
        is_ignored=_is_unwanted,
        texts=lambda example: Texts((example,) if isinstance(example, str) else ()),
    ),
    score=_score,
    compare=compare_losses,
    why_unscored="The model or its chat template rejects the others.",
)
