"""Compares answers to a task's examples: the release's with its source's, and an export's too.

The other checks start at token ids and end at logits. This one starts at a text, a picture or a
sound, and ends where the user's own call does. So it also covers the processor, the pooling, the
prompts, the activation and the names of the labels.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from weightship.chat_templates import ChatRejected
from weightship.checkpoints.files.known_names import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    is_chat_template,
    is_tokenizer_file,
)
from weightship.checkpoints.tokenizer import read_tokens
from weightship.errors import CheckFailed, Error, InputError, first_line
from weightship.inference.clients import Runnable, runnable_around, runnable_release
from weightship.model.libraries import isolated, quietly
from weightship.model.model import Model
from weightship.model.plan import Adapted, Plan
from weightship.model_tasks.registry import task_of
from weightship.model_tasks.task import AnyTask
from weightship.progress import counted
from weightship.release.manifest import Check, not_run, passed

NAME = "task examples"
# For two runs of the same weights in float32, and for a release whose weights were rounded.
MAX_DISTANCE = 1e-3
MAX_DISTANCE_IF_ROUNDED = 0.2

_log = logging.getLogger(__name__)


class CannotAnswer(InputError):
    """The call that a task's users make raises an error on this model. The message says which."""


def ask(task: AnyTask, runnable: Runnable, examples: Sequence[Any]) -> list[Any]:
    """Makes the call of the task's users for each example, or raises CannotAnswer."""
    with running_users_call():
        return task.answer(runnable, examples)


def check_answers(
    name: str,
    fault: str,
    task: AnyTask,
    examples: Sequence[Any],
    expected: Sequence[Any],
    found: Sequence[Any],
    bound: float = MAX_DISTANCE,
) -> Check:
    """Checks that each answer in `found` is within `bound` of the `expected` one.

    Returns the passed check `name`. Raises CheckFailed, which starts with `fault` and names the
    worst example.
    """
    import numpy as np

    distances = [task.distance(*pair) for pair in zip(expected, found, strict=True)]
    worst = int(np.argmax(distances))  # That is the first NaN, if there is one.
    if not distances[worst] <= bound:
        example = examples[worst]
        subject = repr(example)[:90] if isinstance(example, str | tuple) else example
        size = "differs" if np.isinf(distances[worst]) else f"is off by {distances[worst]:.2g}"
        raise CheckFailed(f"{fault}: the answer for {subject} {size} (bound {bound:g}).")
    how = f"within {distances[worst]:.1e} (bound {bound:g})" if task.needs_weights else "exactly"
    return passed(
        name, f"{task.name}: the answers to {counted(len(examples), 'example')} agree {how}"
    )


def check_task(
    plan: Plan, release: Adapted, folder: Path, source: Any, *, tokenizer: Any, is_retokenized: bool
) -> list[Check]:
    """Checks that the release does its task as its source does, through the call that users make.

    The result is empty for a model of no known task. The comparison is "not run" if that call fails
    on the source too, unless the recipe names the task, which makes it an InputError.

    Args:
        release: The release as it was read back from `folder`.
        source: The running model that was trained, with any adapters unmerged.
        tokenizer: The release's tokenizer, as it was loaded from `folder`, or None.
        is_retokenized: Whether the recipe changes the tokenizer on purpose.
    """
    if (task := task_of(plan)) is None:
        return []
    with runnable_release(release, folder) as released:
        with running_users_call():
            checks = list(task.check_release(replace(released, tokenizer=tokenizer)))
        if not task.needs_weights:
            return checks
        _log.info("Putting the examples of %s to the release and its source", task.name)
        trained = _with_trained_files(plan, release.model if is_retokenized else plan.source.model)
        examples = task.examples(trained)
        examples = _without_new_tokens(examples, plan) if is_retokenized else examples
        try:
            with runnable_around(trained, lambda: source) as runnable:
                expected = ask(task, runnable, examples)
        except CannotAnswer as error:
            why = f"the checkpoint does not answer the call of {task.name}: {error}"
            if plan.inputs.settings.task:
                raise InputError(f"The recipe names a task, but {why}") from None
            return [*checks, not_run(NAME, why)]
        try:
            found = ask(task, released, examples)
        except CannotAnswer as error:
            raise CheckFailed(f"The release fails in the call of {task.name}: {error}") from None
    fault = f"At {task.name}, the release does not answer like its source"
    return [*checks, check_answers(NAME, fault, task, examples, expected, found, _bound(release))]


def _with_trained_files(plan: Plan, tokenizer_from: Model) -> Model:
    """Returns the source with its processor's settings and its modules read afresh from the inputs.

    A fault in the choice of those files is then not in the reference. The configs stay the plan's,
    which `load_parity` checks, and the tokenizer is that of `tokenizer_from`, which `tokenization`
    checks.
    """

    def is_tokenizers(name: str) -> bool:
        return is_tokenizer_file(name) or is_chat_template(name)

    inputs, source = plan.inputs, plan.source.model
    files = {name: file for name, file in source.files.items() if not is_tokenizers(name)}
    for found in filter(None, (inputs.base, inputs.checkpoint, *inputs.adapters)):
        files |= {
            name: file
            for name, file in found.files.items()
            if not is_tokenizers(name) and name not in (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG)
        }
    files |= {name: file for name, file in tokenizer_from.files.items() if is_tokenizers(name)}
    return replace(source, files=files)


def _without_new_tokens(examples: Sequence[Any], plan: Plan) -> Sequence[Any]:
    """Returns the examples that hold no token which the recipe adds, or all if each holds one.

    The source has no row for such a token.
    """
    source, release = plan.source.model, plan.release.model
    new = read_tokens(release.files).ids.keys() - read_tokens(source.files).ids.keys()
    kept = [example for example in examples if not any(token in repr(example) for token in new)]
    return kept or examples


def _bound(release: Adapted) -> float:
    """Returns how far the release's answers may be from its source's, going by its dtypes."""
    from weightship.checks.rounding import float_dtypes

    dtypes = float_dtypes(release.model.tensors, *(each.tensors for each in release.adapters))
    return MAX_DISTANCE if dtypes <= {"float32", "float64"} else MAX_DISTANCE_IF_ROUNDED


@contextlib.contextmanager
def running_users_call() -> Iterator[None]:
    """Runs a block quietly and without gradients, and turns a library's error into CannotAnswer."""
    import torch

    try:
        with quietly(), isolated(), torch.no_grad():
            yield
    except ChatRejected as error:
        raise CannotAnswer(f"its chat template rejects the example: {error}") from error
    except Error:
        raise
    except Exception as error:  # A model's own code, or a processor, may raise anything.
        raise CannotAnswer(first_line(error)) from error
