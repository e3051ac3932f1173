"""A decoder in onnxruntime-genai is prompted, and stops, as it was trained."""

import json

import numpy as np
import onnx
import pytest
import tiny
import torch
import transformers

import weightship
from tests.targets.gguf.kit import CHATML, bpe, save_model
from tests.targets.onnx import kit
from weightship.model_tasks.chats import CHATS
from weightship.targets.onnx.runtime import import_onnxruntime

pytestmark = pytest.mark.slow

# Like Llama 3's, it reads tools in a way that makes onnxruntime-genai rewrite them.
TEMPLATE = (
    "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
    + CHATML
    + "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
)
WINDOW = 400  # Beyond the probe of the logits.


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A Mistral with a second stop, and a stale template in its tokenizer's config."""
    folder, tokenizer = tmp_path_factory.mktemp("genai") / "model", bpe(template=TEMPLATE)
    save_model(folder, "mistral", tokenizer, torch.float32, sliding_window=WINDOW)
    stops = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<over>"])
    tiny.edit_json(folder / "generation_config.json", eos_token_id=stops)
    tiny.edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    return folder, kit.release(folder)


def test_the_card_replies_as_transformers_does(chat):
    folder, made = chat
    card = kit.run_card(made.path / "onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for each in CHATS:
        found = card["encode"](each.messages, each.tools, **each.variables)
        assert list(found) == tokenizer.encode(each.prompt(tokenizer)), each.about
    assert "transformers" not in card and isinstance(card["answer"], str)
    assert {check.status for check in kit.checks(made).values()} == {"passed"}


def test_the_logits_are_right_beyond_the_window(chat):
    folder, made = chat
    genai = import_onnxruntime("onnxruntime_genai")
    model = genai.Model(str(made.path / "onnx"))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    ids = np.random.default_rng(0).integers(4, 400, 500, np.int32)
    expected = tiny.logits(tiny.load(folder), torch.tensor(ids)[None].long())[0]
    for part in (slice(0, 499), slice(499, 500)):
        generator.append_tokens(ids[part])
        np.testing.assert_allclose(generator.get_output("logits")[0], expected[part], atol=1e-3)


def with_one_stop(folder):
    settings = tiny.read_json(folder / "genai_config.json")
    settings["model"]["eos_token_id"].pop()
    (folder / "genai_config.json").write_text(json.dumps(settings))


def without_window(folder):
    graph = onnx.load(folder / "model.onnx", load_external_data=False)
    for attribute in (each for node in graph.graph.node for each in node.attribute):
        if attribute.name == "local_window_size":
            attribute.i = -1
    (folder / "model.onnx").write_bytes(graph.SerializeToString())


def with_template(template):
    return lambda folder: (folder / "chat_template.jinja").write_text(template)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (with_one_stop, "its stop tokens: the answer for one question differs"),
        (with_template(TEMPLATE), "the answer for tool definitions differs"),
        (kit.edit_card("json.dumps(variables)", '"{}"'), "the answer for thinking off differs"),
        (without_window, "lacks the model's sliding window of 400 tokens"),
    ],
)
def test_a_miswritten_folder_is_stopped(edit, message, chat, tmp_path):
    folder, made = chat
    with pytest.raises(weightship.CheckFailed, match=message):
        kit.release_with(folder, made.path / "onnx", tmp_path / "out", edit)


def test_what_the_runtimes_template_engine_lacks_is_named_and_left_to_transformers(tmp_path):
    template = "{% if tools %}{{ tools[0].function.name | center(30) }}{% endif %}" + CHATML
    made = kit.release(save_model(tmp_path / "model", tokenizer=bpe(template=template)))
    said = "gives a wrong prompt for: tool definitions; a tool call and its result."
    assert said in (made.path / "onnx/README.md").read_text()
    assert any(said in change for change in made.manifest.changes)

    card, trained = kit.run_card(made.path / "onnx"), tiny.load(made.path)
    ids = card["encode"](CHATS[3].messages, CHATS[3].tools)
    expected = trained.generate(torch.tensor([ids]), max_new_tokens=5)[0, len(ids) :]
    assert card["generate"](ids, 5) == card["tokenizer"].decode(expected, skip_special_tokens=True)


def test_a_model_with_no_template_continues_a_text_after_its_bos(tmp_path):
    tokenizer = bpe(template=None)
    tokenizer.bos_token, tokenizer.add_bos_token = "<|im_start|>", True
    made = kit.release(save_model(tmp_path / "model", tokenizer=tokenizer))
    expected = transformers.AutoTokenizer.from_pretrained(made.path).encode("Bread")
    assert list(kit.run_card(made.path / "onnx")["encode"]("Bread")) == expected
    assert expected[0] == tokenizer.bos_token_id
