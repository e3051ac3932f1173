"""extend-vocab: plans new tokens and their rows, then the files as every reader needs them."""

from collections.abc import Mapping
from typing import Any

from weightship.errors import InputError
from weightship.model.libraries import torch_lock
from weightship.model.plan import Plan
from weightship.recipe.loading import from_arguments
from weightship.recipe.model import Vocab
from weightship.storage.locate import locate
from weightship.tasks._step import step
from weightship.tasks.merge_lora import merge_lora


@step("extend-vocab")
@torch_lock()
def extend_vocab(plan: Plan, vocab: Vocab | Mapping[str, Any]) -> Plan:
    """Adds tokens, and sets the stops and the chat template. Merges first, if that was skipped."""
    from weightship.model.compat.restating import restate_model, restate_tokenizer
    from weightship.model.vocabulary.padding import check_padding_is_carried

    vocab = from_arguments(Vocab, vocab, "extend_vocab's vocab")
    if extend_vocab.name in plan.edits:
        raise InputError("extend_vocab runs once on a plan. Give it all the tokens in one call.")
    plan = plan if plan.edits else merge_lora(plan)
    if vocab.chat_template and not plan.inputs.chat_template:
        template = locate(vocab.chat_template).open()
        plan = plan.replace(inputs=plan.inputs.replace(chat_template=template))

    check_padding_is_carried(plan)
    plan = restate_tokenizer(plan)  # First: a tokenizer with new tokens never equals the base's.
    if vocab.model_dump() != Vocab().model_dump():
        from weightship.model.vocabulary.extension import extend

        plan = extend(vocab, plan)
    return restate_model(plan).replace(edits=(*plan.edits, extend_vocab.name))
