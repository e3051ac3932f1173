"""Puts nodes before a text model's graph that cut each row to the model's length.

onnxruntime would otherwise fail on a text that was tokenized without `truncation=True`. The nodes
drop the tokens that the tokenizer would have dropped, and change nothing in a batch that fits.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class Cut:
    """Where a row is cut. It is laid out as opening, text, separator, second text and closing.

    Attributes:
        limit: The most tokens that a row keeps.
        opening: How many tokens come before the text.
        separator: The ids between the texts of a pair. With none, every row counts as one text.
        closing: The ids after the last text.
        from_left: Whether a text loses its start, and not its end.
        restores_closing: Whether a full row is made to end in `closing`. A tokenizer cuts off the
            end of a chat template, and sentence-transformers puts it back.
    """

    limit: int
    opening: int = 0
    separator: Sequence[int] = ()
    closing: Sequence[int] = ()
    from_left: bool = False
    restores_closing: bool = False


def cut_of(tokenizer: Any, limit: int, *, takes_pairs: bool) -> Cut:
    """Returns the cut that the tokenizer makes with `truncation=True`, at `limit` tokens."""
    encoded = tokenizer(*["a", "b"][: 1 + takes_pairs], return_special_tokens_mask=True)
    tokens = zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True)
    runs: list[list[int]] = [[]]
    for is_added, run in itertools.groupby(tokens, key=lambda token: token[1]):
        if is_added:
            runs[-1] += [index for index, _ in run]
        else:
            runs.append([])
    separator = runs[1] if len(runs) == 3 else ()
    return Cut(limit, len(runs[0]), separator, runs[-1], tokenizer.truncation_side == "left")


def add_cut(graph: ir.Graph, cut: Cut) -> None:
    """Makes the graph take rows of any length, by cutting them before its first node."""
    op = _Nodes()
    traced = {each.name: each for each in graph.inputs if each.name in _TOKEN_INPUTS}
    given = {
        name: ir.Value(name=name, type=value.type, shape=ir.Shape(["batch", "length"]))
        for name, value in traced.items()
    }
    ids = given["input_ids"]
    mask = given.get("attention_mask") or op("Expand", [1], op("Shape", ids))
    count = op("ReduceSum", mask, [1])
    columns = _kept_columns(op, cut, ids, mask, count)
    kept = {name: op("GatherElements", value, columns, axis=1) for name, value in given.items()}
    if cut.restores_closing and cut.closing:
        kept["input_ids"] = _with_closing(op, cut, kept["input_ids"], count)
    for name, value in traced.items():
        value.replace_all_uses_with(kept[name])
        graph.inputs[graph.inputs.index(value)] = given[name]
    graph.insert_before(graph[0], op.nodes)


class _Nodes:
    """Collects new ONNX nodes, in the order in which they run."""

    def __init__(self) -> None:
        """Starts with no nodes."""
        self.nodes: list[ir.Node] = []

    def __call__(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> ir.Value:
        """Adds a node, and returns its last output. Plain integers become constants."""
        values = [
            each
            if isinstance(each, ir.Value)
            else self("Constant", value=ir.tensor(np.array(each, np.int64)))
            for each in inputs
        ]
        node = ir.node(kind, values, attributes, num_outputs=outputs, name=f"cut_{len(self.nodes)}")
        for index, value in enumerate(node.outputs):
            value.name = f"{node.name}_{index}"
        self.nodes.append(node)
        return node.outputs[-1]


def _kept_columns(op: _Nodes, cut: Cut, ids: ir.Value, mask: ir.Value, count: ir.Value) -> ir.Value:
    """Returns the columns that each row keeps, in order: its tokens after the cut, and padding."""
    length = op("Shape", ids, start=1)
    width = op("Min", length, [cut.limit])
    is_token = op("Greater", mask, 0)
    rank, padding_rank = op("CumSum", mask, 1), op("CumSum", op("Sub", 1, mask), 1)
    is_surplus = op("Greater", padding_rank, op("Sub", width, op("Min", count, cut.limit)))
    is_cut = _is_cut(op, cut, op("Where", is_token, ids, -1), rank, count)
    is_dropped = op("Or", op("And", is_token, is_cut), op("And", op("Not", is_token), is_surplus))
    order = op("Add", op("Add", rank, padding_rank), op("Where", is_dropped, length, 0))
    return op("TopK", order, width, largest=0, outputs=2)


def _is_cut(op: _Nodes, cut: Cut, ids: ir.Value, rank: ir.Value, count: ir.Value) -> ir.Value:
    """Returns which tokens are cut, going by `rank`, which counts a row's tokens from 1.

    Of a pair, the longer text loses tokens until it is no longer than the other, and then both do.
    """
    excess = op("Max", op("Sub", count, cut.limit), 0)
    end = op("Sub", count, len(cut.closing))

    def among(start: Any, stop: ir.Value, dropped: ir.Value) -> ir.Value:
        """Returns which ranks are cut from the text that follows rank `start`, up to `stop`."""
        after = start if cut.from_left else op("Sub", stop, dropped)
        last = op("Add", after, dropped)
        return op("And", op("Greater", rank, after), op("LessOrEqual", rank, last))

    if not cut.separator:
        return among(cut.opening, end, excess)
    separates = op("And", op("Equal", ids, cut.separator[0]), op("Greater", rank, cut.opening))
    first_end = op("ReduceMin", op("Where", separates, op("Sub", rank, 1), end), [1])
    second_start = op("Add", first_end, len(cut.separator))
    first, second = op("Sub", first_end, cut.opening), op("Max", op("Sub", end, second_start), 0)
    room = cut.limit - cut.opening - len(cut.separator) - len(cut.closing)
    half = op("Where", op("Greater", first, second), room - room // 2, room // 2)
    kept = op("Min", first, op("Max", op("Sub", room, second), half))
    from_first = op("Min", excess, op("Sub", first, kept))
    from_second = op("Sub", excess, from_first)
    return op(
        "Or", among(cut.opening, first_end, from_first), among(second_start, end, from_second)
    )


def _with_closing(op: _Nodes, cut: Cut, ids: ir.Value, count: ir.Value) -> ir.Value:
    """Returns the ids with the closing ones written over the end of each row that is full."""
    column = op("CumSum", op("Expand", [1], op("Shape", ids)), 1, exclusive=1)
    place = op("Sub", column, cut.limit - len(cut.closing))
    is_closing = op("And", op("GreaterOrEqual", place, 0), op("GreaterOrEqual", count, cut.limit))
    return op("Where", is_closing, op("Gather", cut.closing, op("Max", place, 0)), ids)
