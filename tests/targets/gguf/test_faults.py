"""Each way in which a fine-tune gets lost on its way to llama.cpp stops the release."""

import importlib
import shutil

import pytest
import tiny

import weightship
from tests.targets.gguf import kit
from weightship.targets.gguf import converter, metadata, modelfile, ollama, quantising

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

NOT_LIKE = "the F16 file does not answer like the saved model"


@pytest.fixture
def stopped(out):
    def check(checkpoint, message, types=("Q4_K_M",), **recipe):
        with pytest.raises(weightship.CheckFailed, match=message):
            kit.release(checkpoint, out, types, **recipe)
        assert not out.parent.exists()

    return check


def test_a_missing_light_adapter(base, light_adapter, misled, stopped):
    misled(lambda folder: shutil.copy(base / "model.safetensors", folder))
    stopped(light_adapter, NOT_LIKE)


def test_a_light_adapter_that_only_the_quantised_file_misses(
    base, light_adapter, tmp_path, stopped, monkeypatch
):
    untuned = kit.release(base, tmp_path / "untuned").path / "gguf/chat-F16.gguf"
    quantise = quantising.quantise
    monkeypatch.setattr(quantising, "quantise", lambda tools, _, to: quantise(tools, untuned, to))
    stopped(light_adapter, r"not made from the proven F16 file:\s+values: blk\.0\.attn_k")


def test_a_wrong_rope_base(base, misled, stopped):
    rope = {"rope_theta": 13000.0, "rope_parameters": {"rope_type": "default", "rope_theta": 13e3}}
    misled(lambda folder: tiny.edit_json(folder / "config.json", **rope))
    stopped(base, NOT_LIKE)


def test_q_and_k_that_are_not_permuted(base, stopped, monkeypatch):
    convert = converter._convert_file

    def without_permuting(*arguments):
        importlib.import_module("conversion.llama").LlamaModel.undo_permute = False
        convert(*arguments)

    monkeypatch.setattr(converter, "_convert_file", without_permuting)
    stopped(base, NOT_LIKE)


def test_an_activation_that_llama_cpp_ignores(tmp_path, stopped):
    stopped(kit.save_model(tmp_path / "gelu", hidden_act="gelu"), NOT_LIKE)


def test_a_lost_added_token(base, misled, stopped):
    def with_stale_tokenizer(folder):
        (folder / "added_tokens.json").unlink()
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(base / name, folder)

    misled(with_stale_tokenizer)
    stopped(base, "does not tokenize like(.|\n)*'<laugh>'", vocab={"add_tokens": ["<laugh>"]})


def test_a_lost_second_stop(base, stopped, monkeypatch):
    """As the converter alone loses it."""
    monkeypatch.setattr(metadata, "stop_ids", lambda model, tokenizer: [])
    stopped(base, r"would not stop(.|\n)*'<over>'", vocab={"extra_stop_tokens": ["<over>"]})


def test_a_wrong_template(base, misled, stopped):
    misled(
        lambda folder: (folder / "chat_template.jinja").write_text(kit.CHATML.replace("Be", "be"))
    )
    stopped(base, "llama-server renders a chat unlike transformers")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Be ", "be ", "Ollama renders a chat unlike transformers"),
        ("PARAMETER stop", "# ", "Ollama does not get stop"),
    ],
)
def test_a_wrong_modelfile(base, stopped, monkeypatch, old, new, message):
    right = modelfile.render_modelfile
    monkeypatch.setattr(ollama, "find_ollama", kit.ollama)
    monkeypatch.setattr(
        modelfile, "render_modelfile", lambda *given: right(*given).replace(old, new)
    )
    stopped(base, message, types=["F16"])


def test_a_limit_on_quality(base, stopped):
    gguf = {"types": ["q8_0", "q2_k"], "max_kl": {"Q8_0": 0.002, "Q2_K": 0.002}}
    stopped(base, "The Q2_K file has lost too much", gguf=gguf)
