"""A vision model's tower reaches llama.cpp and Ollama in a projector file, or is refused."""

import base64
import io
import shlex
import shutil
from pathlib import Path

import httpx
import numpy as np
import pytest
import tiny
import torch
import transformers
from PIL import Image

from tests.targets.gguf import kit, vision_kit
from weightship.errors import CheckFailed, InputError
from weightship.inference import clients
from weightship.model_tasks.image_text_to_text import PictureQuestion
from weightship.recipe.targets import Gguf
from weightship.targets.gguf import (
    chat,
    converter,
    installation,
    ollama,
    ollama_pictures,
    vision_families,
)
from weightship.targets.gguf.target import GgufTarget
from weightship.targets.registry import serving_notes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

TOWER, LANGUAGE = r".*vision_tower.*layers\.0.*q_proj(\.linear)?", r".*language_model.*q_proj"
PROVEN = ("projector weights", "picture tokens", "picture in llama-server")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return vision_kit.save_model(tmp_path_factory.mktemp("gemma") / "base", vision_kit.gemma3)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return vision_kit.save_model(tmp_path_factory.mktemp("llava") / "base", vision_kit.llava)


@pytest.fixture
def without_text_checks(monkeypatch):
    monkeypatch.setattr(chat, "check", lambda files, reference: ())


@pytest.fixture
def with_ollama(quick, monkeypatch):
    monkeypatch.setattr(ollama_pictures, "find_ollama", kit.ollama)


def assert_proven(release):
    checks = kit.checks(release)
    assert [checks[f"gguf {name}"].status for name in PROVEN] == ["passed"] * 3
    return checks


def convert_projector_with(monkeypatch, edit):
    """`edit` takes the model's folder and the job, and returns those to use."""
    convert = converter._convert_projector

    def convert_edited(folder, job, is_dry_run):
        convert(*edit(folder, job), is_dry_run)

    monkeypatch.setattr(converter, "_convert_projector", convert_edited)


def served_logprobs(command, question):
    image = {"url": f"data:image/png;base64,{question.png_base64()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question.text}]
    request = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    request |= {"logprobs": True, "top_logprobs": 20, "logit_bias": {"a": 1e4}}
    with kit.llama_server(*command) as url:
        reply = httpx.post(f"{url}/v1/chat/completions", json=request, trust_env=False).json()
    top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return reply["usage"]["prompt_tokens"], {each["id"]: each["logprob"] for each in top}


def test_the_printed_command_serves_a_vision_only_adapter(tmp_path, out, monkeypatch, with_ollama):
    monkeypatch.setattr(ollama, "find_ollama", kit.ollama)
    base = vision_kit.save_model(tmp_path / "base", vision_kit.idefics3, torch.float32)
    adapter = vision_kit.save_adapter(tmp_path / "lora", base, r".*vision_model.*v_proj", 1.0)
    # A release's own name may begin like a projector's.
    release = kit.release(adapter, out, ["F16", "Q8_0"], name="mmproj", verify={})
    checks = assert_proven(release)
    assert "same ids as the processor" in checks["gguf picture tokens"].detail
    assert checks["Ollama picture"].status == checks["task examples"].status == "passed"
    notes = serving_notes(release, [GgufTarget(Gguf())], None)
    assert checks["gguf Q8_0 tied to F16"].status == "passed"
    commands = [shlex.split(note.split("`")[1]) for note in notes if "llama-server" in note]
    assert [Path(each[2]).name for each in commands] == ["mmproj-F16.gguf", "mmproj-Q8_0.gguf"]

    question = PictureQuestion(128, 64)
    count, served = served_logprobs(commands[0], question)
    inputs = question.inputs(transformers.AutoProcessor.from_pretrained(base))
    assert count == inputs["input_ids"].shape[1]
    model, errors = transformers.AutoModelForImageTextToText.from_pretrained(base), []
    for _ in ("untrained", "trained"):
        expected = model(**inputs).logits[0, -1].log_softmax(-1)[list(served)].detach().numpy()
        errors.append(np.abs(expected - list(served.values())).max())
        if len(errors) == 1:
            model.load_adapter(str(adapter))
    assert errors[1] < 0.02 < 0.2 < errors[0]


@pytest.mark.usefixtures("without_text_checks", "with_ollama")
@pytest.mark.parametrize("family", vision_kit.FAMILIES)
def test_family(family, tmp_path, out, monkeypatch):
    monkeypatch.setattr(clients, "STREAMED_FROM_BYTES", 0)  # As at a real size.
    base = vision_kit.save_model(tmp_path / "base", vision_kit.FAMILIES[family])
    checks = assert_proven(kit.release(base, out))
    assert (out / "gguf/mmproj-chat-F16.gguf").exists()
    if family == "qwen3_vl":
        assert not (out / "gguf/Modelfile").exists()
    else:
        assert checks["Ollama picture"].status == "passed"


@pytest.mark.usefixtures("without_text_checks")
@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (vision_kit.idefics3, {"do_image_splitting": False}),
        (vision_kit.idefics3, {"size": {"longest_edge": 64}}),
        (vision_kit.gemma3, {"do_normalize": False, "rescale_factor": 1 / 100}),
    ],
)
def test_settings_that_the_converter_alone_gets_wrong(build, settings, tmp_path, out, monkeypatch):
    if build is vision_kit.idefics3:  # The pinned build always makes a tile, which is refused.
        monkeypatch.setenv(installation.OWN_LLAMA_CPP, str(kit.older_llama_cpp()))
    base = vision_kit.save_model(tmp_path / "base", build, **settings)
    checks = assert_proven(kit.release(base, out))
    assert "as many tokens as the processor" in checks["gguf pictures of other sizes"].detail
    assert "other blanks" in checks["gguf picture tokens, text around"].detail


@pytest.mark.usefixtures("without_text_checks")
def test_llama_cpp_does_pad_what_gemmas_processor_stretches(gemma, tmp_path, out):
    release = kit.release(vision_kit.save_adapter(tmp_path / "lora", gemma, TOWER), out)
    assert "black borders" in kit.checks(release)["gguf pictures of other sizes"].detail
    wide = PictureQuestion(32, 16)

    class Padded(PictureQuestion):
        def png_base64(self):
            square, png = Image.new("RGB", (32, 32)), io.BytesIO()
            square.paste(Image.open(io.BytesIO(base64.b64decode(wide.png_base64()))), (0, 8))
            square.save(png, "PNG")
            return base64.b64encode(png.getvalue()).decode()

    files = {path.name for path in (out / "gguf").iterdir()}
    command = GgufTarget(Gguf()).serve_commands(str(out / "gguf"), "chat", files)[0]
    card = (out / "gguf/README.md").read_text()
    assert "\nllama-server --model ./chat-F16.gguf --mmproj ./mmproj-chat-F16.gguf" in card
    padded = served_logprobs(command, Padded(32, 32))[1]
    assert served_logprobs(command, wide)[1] == pytest.approx(padded, abs=0.01)


@pytest.mark.usefixtures("without_text_checks")
class TestFaults:
    def test_the_bases_tower_in_place_of_a_lightly_trained_one(
        self, gemma, tmp_path, out, monkeypatch
    ):
        adapter = vision_kit.save_adapter(tmp_path / "lora", gemma, TOWER)
        convert_projector_with(monkeypatch, lambda folder, job: (gemma, job))
        with pytest.raises(CheckFailed, match=r"(?s)does not hold.*layers\.0\.self_attn\.q_proj"):
            kit.release(adapter, out)

    @pytest.mark.parametrize(
        ("settings", "error"),
        [
            ({"image_mean": [0.485, 0.456, 0.406]}, "does not answer about a picture like"),
            ({"image_std": [0.27, 0.26, 0.28]}, "does not answer about a picture like"),
            ({"image_seq_length": 4}, "4 tokens, and the image processor gives it 16"),
        ],
    )
    def test_a_misread_processor(self, settings, error, gemma, out, monkeypatch):
        read = vision_families.Gemma3.converter_settings
        monkeypatch.setattr(
            vision_families.Gemma3, "converter_settings", lambda self: read(self) | settings
        )
        with pytest.raises(CheckFailed, match=error):
            kit.release(gemma, out)

    def test_a_tile_that_the_processor_does_not_make(self, tmp_path, out):
        base = vision_kit.save_model(tmp_path / "b", vision_kit.idefics3, size={"longest_edge": 64})
        with pytest.raises(CheckFailed, match="8 tokens, and the image processor gives it 4"):
            kit.release(base, out)

    def test_words_that_the_template_gives_only_the_processor(self, gemma, tmp_path, out):
        base = shutil.copytree(gemma, tmp_path / "base")
        template = base / "chat_template.jinja"
        template.write_text(template.read_text().replace("<start_of", "Picture: <start_of"))
        with pytest.raises(CheckFailed, match="but the processor gives"):
            kit.release(base, out)

    def test_such_words_where_the_processor_does_not_run(self, tmp_path, out, monkeypatch):
        def lacking(_):
            raise ImportError("It needs torchvision")

        monkeypatch.setattr(clients.Runnable, "load_processor", lacking)
        base = vision_kit.save_model(tmp_path / "base", vision_kit.FAMILIES["qwen2_vl"])
        checks = assert_proven(kit.release(base, out))
        assert "the chat template's words" in checks["gguf picture tokens"].detail
        assert "torchvision" in checks["gguf picture tokens, text around"].detail
        template = base / "chat_template.jinja"
        template.write_text(template.read_text().replace("<|vision_s", "Picture: <|vision_s"))
        with pytest.raises(CheckFailed, match="other words around it than the chat template"):
            kit.release(base, tmp_path / "stopped")

    @pytest.mark.usefixtures("with_ollama")
    def test_a_modelfile_without_the_projector(self, tmp_path, out, monkeypatch):
        base = vision_kit.save_model(tmp_path / "base", vision_kit.idefics3)
        monkeypatch.setattr(ollama_pictures, "with_projector", lambda text, *_: text)
        with pytest.raises(CheckFailed, match="Ollama does not read a picture"):
            kit.release(base, out)


@pytest.mark.usefixtures("without_text_checks")
class TestWithoutAProjectorFile:
    def test_an_adapter_on_the_text_model_is_exported(self, llava, tmp_path, out):
        release = kit.release(vision_kit.save_adapter(tmp_path / "lora", llava, LANGUAGE), out)
        assert not list(out.glob("gguf/mmproj*")) and "gguf towers" not in kit.checks(release)
        assert "text model alone" in (out / "README.md").read_text()

    @pytest.mark.parametrize(
        ("build", "modules"),
        [
            (vision_kit.llava, TOWER),
            (vision_kit.llava, r".*projector\.linear_1"),
            (vision_kit.gemma4, r".*audio_tower.*q_proj\.linear"),
        ],
    )
    def test_a_trained_tower_is_refused(self, build, modules, tmp_path, out):
        base = vision_kit.save_model(tmp_path / "base", build)
        with pytest.raises(InputError, match=r"lose part of the training, since .* no projector"):
            kit.release(vision_kit.save_adapter(tmp_path / "lora", base, modules), out)

    def test_the_refusal_names_what_would_give_one(self, gemma, tmp_path, out):
        base = shutil.copytree(gemma, tmp_path / "base")
        adapter = vision_kit.save_adapter(tmp_path / "lora", base, TOWER)
        with pytest.raises(InputError, match="only the task image-text-to-text"):
            kit.release(adapter, out, task="text-generation")
        (base / "processor_config.json").unlink()
        with pytest.raises(InputError, match="Save the processor"):
            kit.release(adapter, out)

    def test_a_full_checkpoint_is_compared_with_its_base(self, llava, tmp_path, out):
        trained = shutil.copytree(llava, tmp_path / "trained")
        name = "multi_modal_projector.linear_1.bias"
        tiny.edit_tensors(trained / "model.safetensors", lambda t: t | {name: t[name] + 0.01})
        with pytest.raises(InputError, match=name):
            kit.release(trained, out, base=str(llava))
        unknown = kit.checks(kit.release(trained, out))["gguf towers"]
        assert unknown.status == "not run" and "set base" in unknown.detail
