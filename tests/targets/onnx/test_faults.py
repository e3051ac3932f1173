"""What an exporter misreads is stopped.

A misreading of the weights or modules is planted by handing in the export of a model that differs
from the checkpoint in just that way. Any other is planted in the exported folder.
"""

import dataclasses
import json
import shutil

import onnx
import pytest
import tiny

import weightship
from tests.targets.onnx import kit
from tests.targets.onnx.kit import edit_card, editing
from weightship.targets.onnx.target import OnnxTarget

pytestmark = pytest.mark.slow

EMBED, RANK, TEXT, TOKEN, IMAGE, SPEECH = TASKS = (
    "feature-extraction",
    "text-ranking",
    "text-classification",
    "token-classification",
    "image-classification",
    "automatic-speech-recognition",
)
WRONG_ANSWER = "does not answer like the saved model: the answer for"


@pytest.fixture
def stopped(exported, tmp_path):
    def check(task, message, *, trained=lambda folder: None, written=lambda folder: None):
        checkpoint, made = exported(task)
        checkpoint = shutil.copytree(checkpoint, tmp_path / "trained")
        trained(checkpoint)
        with pytest.raises(weightship.CheckFailed, match=message):
            kit.release_with(checkpoint, made.path / "onnx", tmp_path / "releases/out", written)
        assert not (tmp_path / "releases").exists()

    return check


def with_tensors(word, change):
    def edit(tensors):
        assert any(word in name for name in tensors)
        return {name: change(each) if word in name else each for name, each in tensors.items()}

    return lambda folder: tiny.edit_tensors(folder / "model.safetensors", edit)


def with_output_from_before(kind):
    """Makes the last node of this kind pass its first input on."""

    def edit(folder):
        model = onnx.load(folder / "model.onnx")
        node = [each for each in model.graph.node if each.op_type == kind][-1]
        node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output))
        onnx.save(model, folder / "model.onnx")

    return edit


def without_closing_token(folder):
    tokenizer = tiny.read_json(folder / "tokenizer.json")
    tokenizer["post_processor"]["single"].pop()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    generic = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": names}
    tiny.edit_json(folder / "tokenizer_config.json", **generic)


def with_swapped_labels(folder):
    labels = tiny.read_json(folder / "config.json")["id2label"]
    tiny.edit_json(
        folder / "config.json", id2label=dict(zip(labels, reversed(labels.values()), strict=True))
    )


def with_swapped_letters(folder):
    ids = tiny.read_json(folder / "vocab.json")
    letters = [token for token in ids if token.isalpha()]
    tiny.edit_json(
        folder / "vocab.json", **dict(zip(letters, map(ids.get, reversed(letters)), strict=True))
    )


def without_audio_normalisation(folder):
    for name in ("preprocessor_config.json", "processor_config.json"):
        if (folder / name).exists():
            text = (folder / name).read_text()
            (folder / name).write_text(
                text.replace('"do_normalize": true', '"do_normalize": false')
            )


IDENTITY = "torch.nn.modules.linear.Identity"
TRAINED = {
    "other pooling": (EMBED, editing("1_Pooling/config.json", pooling_mode="cls")),
    "no truncate_dim": (EMBED, editing("config_sentence_transformers.json", truncate_dim=8)),
    "a lost default prompt": (
        EMBED,
        editing("config_sentence_transformers.json", default_prompt_name="query"),
    ),
    "a later cut": (EMBED, editing("sentence_bert_config.json", max_seq_length=20)),
    "another activation": (
        RANK,
        editing("config_sentence_transformers.json", activation_fn=IDENTITY),
    ),
    "softmax for many labels": (
        TEXT,
        editing("config.json", problem_type="multi_label_classification"),
    ),
    **{
        f"an untrained head, {task}": (task, with_tensors("classifier.weight", lambda t: t.flip(1)))
        for task in (RANK, TEXT, TOKEN, IMAGE)
    },
}
WRITTEN = {
    "no Normalize": (EMBED, with_output_from_before("Div")),
    "a lost prompt": (EMBED, edit_card("'query: '", "''")),
    "no EOS": (EMBED, without_closing_token),
    "no activation": (RANK, with_output_from_before("Sigmoid")),
    "other image normalisation": (IMAGE, editing("preprocessor_config.json", image_std=[0.2] * 3)),
    "other audio normalisation": (SPEECH, without_audio_normalisation),
    "other letters": (SPEECH, with_swapped_letters),
    **{f"other labels, {task}": (task, with_swapped_labels) for task in (TEXT, TOKEN, IMAGE)},
}


@pytest.mark.parametrize("task", TASKS)
def test_the_right_export_passes_against_a_streamed_model(task, exported, tmp_path, monkeypatch):
    monkeypatch.setattr("weightship.inference.clients.STREAMED_FROM_BYTES", 0)
    checkpoint, made = exported(task)
    kit.release_with(checkpoint, made.path / "onnx", tmp_path / "out")


@pytest.mark.parametrize("fault", TRAINED)
def test_a_misread_model(fault, stopped):
    task, edit = TRAINED[fault]
    stopped(task, WRONG_ANSWER, trained=edit)


@pytest.mark.parametrize("fault", WRITTEN)
def test_a_miswritten_folder(fault, stopped):
    task, edit = WRITTEN[fault]
    stopped(task, WRONG_ANSWER, written=edit)


@pytest.mark.parametrize("task", TASKS)
def test_a_lost_light_adapter(task, exported, tmp_path):
    checkpoint, made = exported(task)
    tiny.save_adapter(
        tmp_path / "adapter", checkpoint, size=0.02, target_modules=r".*(value|v_proj)"
    )
    with pytest.raises(weightship.CheckFailed, match="does not answer like the saved model"):
        kit.release_with(tmp_path / "adapter", made.path / "onnx", tmp_path / "out")


def test_a_reranker_that_is_exported_as_an_embedder(exported, tmp_path):
    headless = exported(EMBED)[1].path / "onnx"
    card = exported(RANK)[1].path / "onnx/README.md"
    with pytest.raises(weightship.CheckFailed, match=r"cannot run onnx/.*scores"):
        kit.release_with(
            exported(RANK)[0], headless, tmp_path / "out", lambda to: shutil.copy(card, to)
        )


def test_an_exporter_that_skips_the_dense_module(exported, tmp_path, monkeypatch):
    checkpoint, write = exported(EMBED)[0], OnnxTarget.write

    def misread(self, model, folder):
        copy = shutil.copytree(model.folder, tmp_path / "misread")
        modules = [m for m in tiny.read_json(copy / "modules.json") if "Dense" not in m["type"]]
        (copy / "modules.json").write_text(json.dumps(modules))
        return write(self, dataclasses.replace(model, folder=copy), folder)

    monkeypatch.setattr(OnnxTarget, "write", misread)
    with pytest.raises(weightship.CheckFailed, match=WRONG_ANSWER):
        kit.release(checkpoint, tmp_path / "out")


def test_a_pooling_that_cannot_leave_out_the_prompt(stopped):
    stopped(EMBED, "prompt_length", trained=editing("1_Pooling/config.json", include_prompt=False))


def test_a_lost_bias(stopped):
    stopped(TEXT, WRONG_ANSWER, trained=editing("config.json", score_offset=0.01))


def test_a_tokenizer_file_that_cuts_nowhere(stopped):
    stopped(
        TEXT,
        "Loaded by tokenizers, the tokenizer",
        written=editing("tokenizer.json", truncation=None),
    )
