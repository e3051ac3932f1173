"""The nodes before a graph cut a batch as the tokenizer would have."""

import random

import numpy as np
import onnx_ir as ir
import pytest
import task_models
from tokenizers.processors import TemplateProcessing

from weightship.targets.onnx.cutting import Cut, add_cut, cut_of
from weightship.targets.onnx.runtime import import_onnxruntime

LAYOUTS = {
    "bert": ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
    "roberta": ("[CLS] $A [SEP]", "[CLS] $A [SEP] [SEP] $B [SEP]"),
    "xlnet": ("$A [SEP] [CLS]:2", "$A [SEP] $B:1 [SEP]:1 [CLS]:2"),
    "llama": ("[CLS] $A", "[CLS] $A [CLS]:1 $B:1"),
}


def cutter(cut, names):
    """Returns a function that runs the cut alone."""
    inputs = [ir.val(name, ir.DataType.INT64, ["batch", "kept"]) for name in names]
    outputs = [ir.val(f"kept_{name}", ir.DataType.INT64) for name in names]
    nodes = [ir.node("Identity", [i], outputs=[o]) for i, o in zip(inputs, outputs, strict=True)]
    graph = ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": 20}, name="cut")
    add_cut(graph, cut)
    model = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
    session = import_onnxruntime().InferenceSession(model)
    return lambda batch: dict(zip(names, session.run(None, dict(batch)), strict=True))


@pytest.mark.parametrize("limit", [12, 13])
@pytest.mark.parametrize("padding", ["right", "left"])
@pytest.mark.parametrize("truncation", ["right", "left"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_cut_is_the_tokenizers(layout, truncation, padding, limit):
    tokenizer, (single, pair) = task_models.word_pieces(), LAYOUTS[layout]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=single, pair=pair, special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    tokenizer.truncation_side, tokenizer.padding_side = truncation, padding
    run = cutter(cut_of(tokenizer, limit, takes_pairs=True), tokenizer.model_input_names)
    draw = random.Random(0)

    def text():
        return " ".join(draw.choices("abcdefgh", k=draw.choice([2, 3, 5, 6, 9, 11, 20, 30])))

    for _ in range(40):
        batch = [draw.choice([text(), (text(), text())]) for _ in range(draw.randint(1, 4))]
        options = {"padding": True, "return_tensors": "np"}
        found = run(tokenizer(batch, **options))
        for name, array in tokenizer(batch, truncation=True, max_length=limit, **options).items():
            np.testing.assert_array_equal(found[name], array, err_msg=f"{name} of {batch}")


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ([1, 2, 8, 9], [1, 2, 8, 9]),
        ([1, 2, 3, 4, 5], [1, 2, 3, 8, 9]),
        ([1, 2, 3, 4, 5, 8, 9], [1, 2, 3, 8, 9]),
    ],
)
def test_a_full_row_ends_as_the_chat_template_does(given, kept):
    run = cutter(Cut(5, closing=[8, 9], restores_closing=True), ["input_ids"])
    assert run({"input_ids": np.array([given])})["input_ids"].tolist() == [kept]
