"""The tasks that plan a release's model. They work on a `Plan`, and write nothing.

A plan's tensors are lazy: merging and extending only describe the work, which is done when
`save_serving` streams the plan to the disk. torch is imported when a task runs.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from weightship.changes import Change
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.opening import open_model
from weightship.checkpoints.training import picking
from weightship.errors import InputError
from weightship.model.libraries import torch_lock
from weightship.model.plan import Plan
from weightship.model_tasks.registry import describe_task, task_of
from weightship.model_tasks.text_generation import is_chat_task
from weightship.recipe.loading import from_arguments
from weightship.recipe.settings import Files, Loading, Lora, Metric, Serving, Vocab
from weightship.release.lineage import EarlierReleases
from weightship.storage.locate import locate
from weightship.targets.target import Target, require_served
from weightship.tasks._step import step


@step("load-checkpoint")
@torch_lock()
def load_checkpoint(
    checkpoint: str | Path | Sequence[str | Path] | Inputs,
    *,
    dtype: str = "keep",
    pick: str | Metric | Mapping[str, Any] | None = None,
    average: int = 1,
    base: str | Path | None = None,
    state_key: str | None = None,
    lora: Lora | Mapping[str, Any] | None = None,
    files: Files | Mapping[str, Any] | None = None,
    config: Mapping[str, Any] | None = None,
    generation: Mapping[str, Any] | None = None,
    value_head: str | None = None,
    task: str | None = None,
    allow_other_base: bool = False,
    fill_missing_from_base: bool = False,
    trust_remote_code: bool = False,
) -> Plan:
    """Reads a checkpoint's tensor names, shapes and settings, and plans its model as trained.

    Every shape is checked, but the weights are not copied until the plan is saved.

    Each keyword is the recipe's key of that name, and `dtype` is its `serving.dtype`. In a recipe's
    run, `checkpoint` is the `Inputs` that were opened with the recipe's settings, and every keyword
    but `dtype` is ignored.
    """
    label = "The call of load_checkpoint"
    serving = from_arguments(Serving, {"dtype": dtype}, label)
    if not isinstance(checkpoint, Inputs):
        given = {
            "checkpoint": checkpoint or "",
            "pick": pick,
            "average": average,
            "base": base,
            "state_key": state_key,
            "lora": lora,
            "files": files,
            "config": config,
            "generation": generation,
            "value_head": value_head,
            "task": task,
            "allow_other_base": allow_other_base,
            "fill_missing_from_base": fill_missing_from_base,
            "trust_remote_code": trust_remote_code,
        }
        settings = from_arguments(Loading, given, label)
        settings = settings.model_copy(update={"folder": str(Path.cwd())})
        checkpoint = open_model(picking.pick(settings), settings, EarlierReleases())
    from weightship.model.load import plan_as_trained

    return plan_as_trained(checkpoint, serving.dtype)


@step("merge-LoRA")
@torch_lock()
def merge_lora(plan: Plan, lora: Lora | Mapping[str, Any] | None = None) -> Plan:
    """Plans the merge of any adapters into the weights, and then any average of checkpoints.

    Args:
        plan: What `load_checkpoint` returned.
        lora: The recipe's `lora` section. By default it is the one that `load_checkpoint` was
            given; if it differs from that, the checkpoint is loaded again.

    Raises:
        InputError: The plan has been merged or extended already.
    """
    from weightship.model.average import plan_average
    from weightship.model.lora.planning import plan_merge

    if plan.edits:
        raise InputError("merge_lora takes the plan that load_checkpoint returned, and runs once.")
    settings = plan.inputs.settings
    wanted = settings.lora if lora is None else from_arguments(Lora, lora, "merge_lora's lora")
    if wanted != settings.lora:  # Further adapters and alpha take effect while loading.
        same = {key: getattr(settings, key) for key in Loading.model_fields if key != "lora"}
        del same["written"], same["folder"], same["pick"]  # The checkpoints are picked already.
        reloaded = load_checkpoint(**same, lora=wanted, dtype=plan.dtype)
        plan.inputs.check_unchanged()
        plan = reloaded.replace(inputs=reloaded.inputs.replace(ranking=plan.inputs.ranking))
    plan = plan_merge(plan)
    return (plan_average(plan) if plan.averaged else plan).replace(edits=(merge_lora.name,))


@step("extend-vocab")
@torch_lock()
def extend_vocab(plan: Plan, vocab: Vocab | Mapping[str, Any]) -> Plan:
    """Plans new tokens and their embedding rows, the stop tokens and the chat template.

    Even with an empty `vocab`, it plans to rewrite the tokenizer's files and the model's config in
    a form that other runtimes, such as transformers 4 and vLLM, read too, and makes a chat model
    stop where its template ends a reply. If `merge_lora` was skipped, that runs first.

    Args:
        plan: What `merge_lora` or `load_checkpoint` returned.
        vocab: The recipe's `vocab` section.

    Raises:
        InputError: The plan has been extended already.
    """
    from weightship.model.compat.model import plan_compatible_model
    from weightship.model.compat.tokenizer import plan_compatible_tokenizer
    from weightship.model.vocabulary.special_tokens import check_padding_is_carried
    from weightship.model.vocabulary.turn_ends import plan_turn_ends

    vocab = from_arguments(Vocab, vocab, "extend_vocab's vocab")
    if extend_vocab.name in plan.edits:
        raise InputError("extend_vocab runs once on a plan. Give it all the tokens in one call.")
    plan = plan if plan.edits else merge_lora(plan)
    if vocab.chat_template and not plan.inputs.chat_template:
        template = locate(vocab.chat_template).open()
        plan = plan.replace(inputs=plan.inputs.replace(chat_template=template))

    check_padding_is_carried(plan)
    plan = plan_compatible_tokenizer(
        plan
    )  # First: a tokenizer with new tokens never equals the base's.
    if vocab.model_dump() != Vocab().model_dump():
        from weightship.model.vocabulary.extension import plan_vocabulary

        plan = plan_vocabulary(vocab, plan)
    plan = plan_compatible_model(plan)  # It refuses a template that loops, so it comes first.
    if is_chat_task(task_of(plan)):
        plan = plan_turn_ends(plan)
    return plan.replace(edits=(*plan.edits, extend_vocab.name))


@step("check-plan")
@torch_lock()
def check_plan(
    plan: Plan | None, targets: Sequence[Target], max_shard_size: int
) -> tuple[Change, ...]:
    """Returns the changes that saving `plan` and exporting `targets` will make, without writing.

    It raises if the model cannot be saved, or does not suit a target. This is the last check before
    any weight is written, and a dry run ends with it. `plan` is None for a recipe with no
    checkpoint, which derives a Core ML bundle from another.
    """
    changes: tuple[Change, ...] = ()
    if plan:
        from weightship.writer.saving import describe_serving

        changes = (*describe_serving(plan, max_shard_size), *describe_task(plan))
        for target in targets:
            require_served(target, plan)
    return (*changes, *(change for target in targets for change in target.describe(plan)))
