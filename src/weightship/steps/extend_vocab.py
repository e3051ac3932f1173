"""extend-vocab: plans new tokens, their rows, and the tokens with a role."""

from weightship.model.plan import Plan
from weightship.recipe.model import Recipe, Vocab


def extend_vocab(recipe: Recipe, plan: Plan) -> Plan:
    if recipe.vocab.model_dump() == Vocab().model_dump():
        return plan
    from weightship.vocabulary.extension import extend

    return extend(recipe.vocab, plan)
