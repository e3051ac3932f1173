"""Calls, in their order, the edits that make a model load in other readers than transformers 5."""

from dataclasses import replace

from weightship.model.compat.activation import with_activation_in_config
from weightship.model.compat.config import with_older_keys
from weightship.model.compat.draft_layers import with_draft_layers_as_counted
from weightship.model.compat.head import with_compatible_head
from weightship.model.compat.tensor_names import with_published_names
from weightship.model.compat.vllm_backend import remarks_on_own_code
from weightship.model.plan import Plan
from weightship.model.vocabulary.chat_template import check_templates_terminate


def plan_compatible_model(plan: Plan) -> Plan:
    """Edits the planned model so that other runtimes load the same model as transformers 5 does.

    The edits, for transformers 4, vLLM and llama.cpp, cover the tie between the head and the
    embeddings, the tensors' names, the layers for multi-token prediction, and older config keys.
    Where no edit can help, the plan gets a warning. The release of an unmerged adapter is left as
    it is, since it is loaded with the base's config.

    Raises:
        TemplateOverLimit: A chat template would hang a server. This is checked for adapters too.
    """
    check_templates_terminate(plan.release.model)
    if plan.release.adapters:
        return plan
    model, head_changes = with_compatible_head(plan.release.model)
    model, name_changes = with_published_names(model, plan.inputs)
    model, draft_changes = with_draft_layers_as_counted(model, plan.inputs)
    model, key_changes = with_older_keys(model)
    model, activation_changes = with_activation_in_config(model)
    changes = [*head_changes, *name_changes, *draft_changes, *key_changes, *activation_changes]
    return plan.after(replace(plan.release, model=model), [*changes, *remarks_on_own_code(model)])
