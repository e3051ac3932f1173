"""Finds every `ModelTask` in this package, and the one that a model is for."""

import functools
import importlib
import pkgutil

from weightship import model_tasks
from weightship.changes import Change, remark
from weightship.errors import InputError
from weightship.model.model import Model
from weightship.model.plan import Plan
from weightship.model_tasks.task import AnyTask


@functools.cache
def all_tasks() -> tuple[AnyTask, ...]:
    """Returns the `TASK` of each module in this package, in the order of the modules' names."""
    names = sorted(each.name for each in pkgutil.iter_modules(model_tasks.__path__))
    modules = (importlib.import_module(f"{model_tasks.__name__}.{name}") for name in names)
    return tuple(module.TASK for module in modules if hasattr(module, "TASK"))


def task_named(name: str) -> AnyTask:
    """Returns the task that has this name on the Hub, or raises InputError with the known names."""
    tasks = {task.name: task for task in all_tasks()}
    if name not in tasks:
        raise InputError(f"task: {name} is unknown.\nChoose one of {', '.join(sorted(tasks))}.")
    return tasks[name]


def recognise(model: Model) -> AnyTask | None:
    """Returns the task that the model's class and files show, or None if they show no known one.

    Raises InputError if they show two tasks, of which neither narrows the other.
    """
    evident = [task for task in all_tasks() if task.suits(model) and task.is_evident(model)]
    general = {name for task in evident for name in task.narrows}
    found = [task for task in evident if task.name not in general]
    if len(found) > 1:
        names = " or ".join(task.name for task in found)
        raise InputError(f"{model.label} may be meant for {names}.\nSet task to one of them.")
    return found[0] if found else None


def task_of(plan: Plan) -> AnyTask | None:
    """Returns the task of the planned release, as `task_for` finds it."""
    return task_for(plan.release.model, plan.inputs.settings.task)


def task_for(model: Model, name: str | None) -> AnyTask | None:
    """Returns the task with the `name` that a recipe gives, or else the model's recognised one.

    The result is None for a model of no known task. Raises InputError if the model cannot do the
    named task.
    """
    from weightship.model.architecture import architecture_of

    if name is None:
        return recognise(model)
    if not (task := task_named(name)).suits(model):
        raise InputError(
            f"task: {name} needs {task.needs}, which this {architecture_of(model).name} is not.\n"
            "Remove task, or name another."
        )
    return task


def describe_task(plan: Plan) -> tuple[Change, ...]:
    """Returns a sentence that names the planned model's task, or none if it has no known one."""
    task = task_of(plan)
    return (remark(f"The model's task is {task.name}."),) if task else ()
