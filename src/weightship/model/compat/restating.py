"""The order of the edits for other readers. None changes what transformers 5 computes."""

from dataclasses import replace

from weightship.changes import Change, action
from weightship.checkpoints.tokenizer_json import TOKENIZER_JSON
from weightship.model.compat import tokenizer_config
from weightship.model.compat.base_tokenizer import with_base_files
from weightship.model.compat.config import with_older_keys
from weightship.model.compat.head import with_readable_head
from weightship.model.compat.towers import with_older_tower_names
from weightship.model.model import Model
from weightship.model.plan import Plan
from weightship.model.vocabulary.templates import check_templates_end
from weightship.model.vocabulary.tokenizer import has_tokenizer


def restate_tokenizer(plan: Plan) -> Plan:
    model, base = plan.release.model, plan.inputs.base
    if not has_tokenizer(model):
        return plan
    model, changes = tokenizer_config.without_private_settings(model), list[Change]()
    if base:
        model, changes = with_base_files(model, base)
        model = tokenizer_config.without_private_settings(model)
    is_of_5, fast = tokenizer_config.is_saved_by_5(model), model.files.get(TOKENIZER_JSON)
    # The publisher of a base may have meant its limits.
    if fast and (is_of_5 or not base or fast is not base.files.get(TOKENIZER_JSON)):
        model = tokenizer_config.without_training_limits(model)
        if model.files[TOKENIZER_JSON] is not fast:
            changes.append(
                action("Dropped", "drop", "the truncation and padding left in tokenizer.json.")
            )
    if is_of_5:
        model = tokenizer_config.in_both_dialects(model)
        changes.append(
            action(
                "Restated",
                "restate",
                "the tokenizer's settings, so that transformers 4 reads them too.",
            )
        )
    elif plan.release.adapters:
        model = tokenizer_config.with_class_named(model)
    return _with_model(plan, tokenizer_config.with_template_in_config(model), changes)


def restate_model(plan: Plan) -> Plan:
    check_templates_end(plan.release.model)
    if plan.release.adapters:
        return plan  # Its readers take the base's config.
    model, of_head = with_readable_head(plan.release.model)
    base = plan.inputs.base
    has_bases_names = bool(base and model.tensors.keys() & base.weights.tensors.keys())
    model, of_towers = with_older_tower_names(model, has_bases_names=has_bases_names)
    model, of_keys = with_older_keys(model)
    return _with_model(plan, model, [*of_head, *of_towers, *of_keys])


def _with_model(plan: Plan, model: Model, changes: list[Change]) -> Plan:
    return plan.after(replace(plan.release, model=model), changes)
