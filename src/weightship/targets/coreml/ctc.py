"""Finds a graph's CTC head, and checks that a vocabulary fits it."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from weightship.errors import InputError, listed
from weightship.release.manifest import Check, passed
from weightship.storage.files import File
from weightship.storage.text import read_json
from weightship.targets.coreml import graph
from weightship.targets.coreml.graph import Message, shape_of

# What exporters put between a head's projection and the output: layout, bias, masks, log-softmax.
_BETWEEN = re.compile(
    "cast|identity|transpose|reshape|squeeze|expand_dims|slice_by_.*|add|sub|mul|real_div|clip"
    "|select|exp|log|softmax"
)
_CLASS_AXIS = {"linear": -1, "matmul": -1, "conv": 1}
_NAMED_AS_SCORES = re.compile("ctc|logit|prob", re.IGNORECASE)


@dataclass(frozen=True)
class Head:
    """An output of a graph that may hold the scores of the CTC classes.

    Attributes:
        output: The output's name.
        width: Its number of classes.
        certain: Whether it comes from a softmax or is named as scores, so that it is surely a head.
    """

    output: str
    width: int
    certain: bool


def check_vocabulary(spec: Message, label: str, vocabulary: File, blank_id: int | None) -> Check:
    """Checks that each function of the Core ML model `spec` has a CTC output to fit `vocabulary`.

    It fits if it has one class for each token; only the blank may lack a token. A `blank_id` of
    None means the last class. If no output fits, raises InputError, which names the model by
    `label`.
    """
    head = _find_ctc_head(spec, label, vocabulary, blank_id)
    detail = f"The vocabulary fits the {head.width} classes of {head.output}."
    return passed("coreml-vocabulary", detail)


def vocabulary_mismatch(ids: Collection[int], width: int, blank_id: int | None) -> str | None:
    """Says why a vocabulary's `ids` do not fit a CTC head of `width` classes, or returns None.

    They fit if each class has exactly one id, though the blank may have none. If `blank_id` is
    None, the blank is the last class.
    """
    blank = width - 1 if blank_id is None else blank_id
    if not 0 <= blank < width:
        return f"the blank's id, {blank}, is not one of the {width} classes"
    if len(ids) not in (width - 1, width):
        return f"{width} classes need {width - 1} or {width} tokens, and it has {len(ids)}"
    if wrong := sorted((set(ids) ^ set(range(width))) - {blank}):
        return f"it and the {width} classes differ at id {wrong[0]}, which is not the blank's"
    return None


def _read_token_ids(file: File) -> set[int]:
    """Returns the token ids in a vocabulary file.

    The JSON may be a list of tokens, or a mapping from id to token or from token to id. Raises
    InputError for anything else, for an empty vocabulary, and for an id that several tokens have.
    """
    content = read_json(file)
    if isinstance(content, list):
        content = {str(position): token for position, token in enumerate(content)}
    ids = []
    if isinstance(content, dict):
        if all(type(value) is int for value in content.values()):
            ids = list(content.values())
        elif all(re.fullmatch("[0-9]{1,9}", k) and isinstance(v, str) for k, v in content.items()):
            ids = [int(key) for key in content]
    if not ids:
        raise InputError(
            f"{file.label} is not a vocabulary.\n"
            "It must hold a list of tokens, or map ids to tokens, or tokens to ids."
        )
    if len(set(ids)) != len(ids):
        raise InputError(f"{file.label} gives one id to several tokens. Give each its own.")
    return set(ids)


def _find_ctc_head(spec: Message, label: str, vocabulary: File, blank_id: int | None) -> Head:
    """Finds the output of the Core ML model `spec` that scores each token of `vocabulary`.

    Every function must have one, or InputError is raised, naming the model by `label`. The one
    returned is that of the alphabetically first function. If a function has outputs that follow a
    softmax or have a name such as `ctc_logits`, only those are considered.
    """
    ids = _read_token_ids(vocabulary)
    found = []
    for name, function in sorted(spec.mlProgram.functions.items()):
        block = graph.main_block(function)
        heads = list(_possible_heads(block))
        certain = [head for head in heads if head.certain]
        fitting = [
            head for head in certain or heads if not vocabulary_mismatch(ids, head.width, blank_id)
        ]
        if not fitting and certain:
            mismatch = vocabulary_mismatch(ids, certain[0].width, blank_id)
            raise InputError(
                f"The vocabulary {vocabulary.label} does not fit the CTC output "
                f"{certain[0].output} of {label}: {mismatch}.\n"
                "Use the vocabulary that the model was trained with."
            )
        if not fitting:
            raise InputError(
                f"{label} has no CTC head that fits the vocabulary: no output that {name} keeps "
                f"scores {len(ids)} tokens and a blank.\nExport the encoder with its CTC head, and "
                f"keep that out of coreml.drop_outputs. It would keep:{listed(block.outputs)}"
            )
        found.append(fitting[0])
    return found[0]


def _possible_heads(block: Message) -> Iterator[Head]:
    """Yields the outputs of a Core ML block that may hold CTC scores, with their number of classes.

    They have two or more dimensions, and come from a linear, matmul, conv or softmax op, or have
    "ctc", "logit" or "prob" in their name.
    """
    producers = graph.producers(block)
    for output in block.outputs:
        shape = _result_shape(output, producers)
        if len(shape) < 2:
            continue
        named = _NAMED_AS_SCORES.search(output) is not None
        width, normalised = _projection_behind(output, producers)
        if width in shape and width:
            yield Head(output, width, named or normalised)
        elif (named or normalised) and shape[-1]:
            yield Head(output, shape[-1], certain=True)


def _projection_behind(name: str, producers: Mapping[str, Message]) -> tuple[int | None, bool]:
    """Traces the Core ML tensor `name` back to the linear, matmul or conv op that it comes from.

    Only ops such as reshape, add and softmax may lie between, and only the first computed input of
    each is followed. `producers` gives the op that makes each tensor. Returns that projection's
    number of output features, or None if there is no projection, and whether a softmax was passed
    on the way.
    """
    normalised = False
    for _ in producers:  # Bounded, for a graph that defines a name twice.
        if name not in producers:
            break
        operation = producers[name]
        if operation.type in _CLASS_AXIS and len(shape := _result_shape(name, producers)) >= 2:
            return shape[_CLASS_AXIS[operation.type]], normalised
        if not _BETWEEN.fullmatch(operation.type):
            break
        normalised |= operation.type == "softmax"
        operands = [
            binding.name
            for parameter in ("x", "y", "a", "b")
            if parameter in operation.inputs
            for binding in operation.inputs[parameter].arguments
            if binding.name in producers and not producers[binding.name].type.startswith("const")
        ]
        name = operands[0] if operands else ""
    return None, normalised


def _result_shape(name: str, producers: Mapping[str, Message]) -> tuple[int | None, ...]:
    """Returns the declared shape of the Core ML tensor `name`, or () if no op makes it.

    `producers` gives the op that makes each tensor, by the tensor's name.
    """
    results = producers[name].outputs if name in producers else ()
    return next((shape_of(result.type) for result in results if result.name == name), ())
