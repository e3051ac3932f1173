"""Defines `ModelTask`: one job that models do, and how a release is proven on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from weightship.inference.clients import Runnable
from weightship.metrics.metric import Metric
from weightship.model.model import Model
from weightship.release.manifest import Check, Library

Example = TypeVar("Example")
Answer = TypeVar("Answer")


@dataclass(frozen=True, kw_only=True)
class ModelTask(Generic[Example, Answer]):
    """One job that models do: how to recognise it, what users send, and what they must get back.

    Attributes:
        name: The Hub's name for the task, which is also the value of the recipe's `task`.
        needs: What a model must be and have, to follow "needs" in an error.
        suits: Tells whether a model can do the task, so that a recipe may name it.
        is_evident: Tells whether a model that suits the task is meant for it, going by its files.
        narrows: The names of more general tasks, which lose to this one if both are evident.
        examples: Returns what users would send to a model: texts, pairs, chats, pictures or sound.
        answer: Makes the call that users make, and returns an answer for each example.
        distance: Says how far the second of two answers is from the first, the right one: 0 if they
            are equal, about 1 if they are unrelated, and infinity if they differ in kind.
        needs_weights: False if `answer` gives only what the model is prompted with. The rest of
            such a model's answer is its logits, which other checks compare at less cost.
        check_release: Checks what must hold of a release whatever was trained, or raises
            CheckFailed.
        metric: The gate's score, with the fields that a held-out record needs.
        library: The library whose call users make.
        usage: Returns the card's Python code for that call, which leaves its result in `answer`. It
            can use `folder` and, for transformers, `model` and either `processor` or `tokenizer`.
        endpoint: The path at which servers such as vLLM and llama-server answer, if they do.
    """

    name: str
    needs: str
    suits: Callable[[Model], bool]
    is_evident: Callable[[Model], bool] = lambda model: True
    narrows: tuple[str, ...] = ()
    examples: Callable[[Model], Sequence[Example]]
    answer: Callable[[Runnable, Sequence[Example]], list[Answer]]
    distance: Callable[[Answer, Answer], float]
    needs_weights: bool = True
    check_release: Callable[[Runnable], Sequence[Check]] = lambda release: ()
    metric: Metric[Any]
    library: Library = "transformers"
    usage: Callable[[Model], str]
    endpoint: str | None = None


AnyTask = ModelTask[Any, Any]
