"""In the real vLLM, a release and its 8-bit folders answer as the live model does."""

import base64
import io

import httpx
import pytest
import tiny
import torch
import transformers
import vllm_server
from PIL import Image

import weightship
from tests.support.vllm_families import LIMITS, NAME, tune

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick"), pytest.mark.xdist_group("vllm")]


@pytest.fixture(autouse=True)
def _built():
    vllm_server.require()


def error(tuned, command):
    with vllm_server.running(command) as url:
        return tuned.error(url)


@pytest.mark.parametrize(
    ("name", "schemes"),
    [
        ("llama", "fp8 int8"),
        ("qwen3_5", "fp8"),  # Linear attention, a tower and a draft layer.
        ("deepseek_v3", "int8"),  # Latent attention, and a draft layer among the decoder's.
        ("qwen3_vl_moe", "fp8"),  # transformers saves its experts transposed.
        ("gemma4_moe", "int8"),
        ("granitemoe", "fp8"),
        ("gemma2-untied", "int8"),
        ("gpt_oss", ""),
    ],
)
def test_each_folder_answers_as_the_live_model(name, schemes, tmp_path, out):
    tuned = tune(name, tmp_path)
    commands = tuned.commands(tuned.release(out, *schemes.split()))
    assert list(commands) == [tuned.case.dtype, *schemes.split()]
    for kind, command in commands.items():
        assert error(tuned, command) < LIMITS[kind], kind


def test_gemma_3n_needs_the_option_that_the_plan_names(tmp_path, out):
    tuned = tune("gemma3n_text", tmp_path)
    (command,) = tuned.commands(tuned.release(out)).values()
    assert error(tuned, command) < LIMITS["float32"]
    assert error(tuned, [*command, "--model-impl", "vllm"]) > 0.01


def test_an_untied_head_that_no_code_of_vllm_uses_is_refused(tmp_path, out):
    tuned = tune("lfm2", tmp_path, is_untied=True)
    with pytest.raises(weightship.InputError, match="vLLM has no separate head for a lfm2"):
        tuned.release(out, "fp8")
    release = tuned.release(out)
    (command,) = tuned.commands(release).values()
    assert error(tuned, command) > 0.4
    with pytest.raises(vllm_server.Refused, match="conv"):
        error(tuned, [*command, "--model-impl", "transformers"])


def test_planted_faults_in_8_bit_experts_show(tmp_path, out):
    def swap(tensors):
        for gate in [name for name in tensors if ".experts." in name and "gate_proj" in name]:
            up = gate.replace("gate_proj", "up_proj")
            tensors[gate], tensors[up] = tensors[up], tensors[gate]

    tuned = tune("qwen3_moe", tmp_path)
    commands = tuned.commands(tuned.release(out, "fp8", "int8"))
    for kind, folder in {"float32": out, "fp8": out / "fp8", "int8": out / "int8"}.items():
        tiny.edit_tensors(folder / "model.safetensors", swap)
        assert error(tuned, commands[kind]) > LIMITS[kind], kind


def test_a_draft_layer_that_is_not_listed_as_plain_shows(tmp_path, out):
    tuned = tune("glm4_moe", tmp_path)
    command = tuned.commands(tuned.release(out, "fp8"))["fp8"]
    assert error(tuned, command) < LIMITS["fp8"]
    settings = tiny.read_json(out / "fp8/config.json")["quantization_config"]
    settings["ignore"] = [e for e in settings["ignore"] if "layers.2" not in e.replace("\\", "")]
    tiny.edit_json(out / "fp8/config.json", quantization_config=settings)
    with pytest.raises(vllm_server.Refused, match=r"not initialized from checkpoint.*layers\.2\."):
        error(tuned, command)


def test_a_picture_is_seen_as_the_live_model_sees_it(tmp_path, out):
    tuned, noise = tune("qwen3_vl", tmp_path), torch.Generator().manual_seed(0)
    picture = Image.fromarray(torch.randint(256, (64, 96, 3), generator=noise).byte().numpy())
    picture.save(png := io.BytesIO(), "PNG")
    address = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": address}}, {"type": "text", "text": "?"}]
    # The whole processor needs torchvision. It repeats the token for each square of 32 pixels.
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    inputs = tokenizer(prompt.replace("<|image_pad|>", "<|image_pad|>" * 6), return_tensors="pt")
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == tuned.base.config.image_token_id).int()
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(tmp_path / "base")
    with torch.no_grad():
        live, without = (
            tuned.live(**inputs, **images(each, return_tensors="pt")).logits[0, -1].log_softmax(-1)
            for each in (picture, Image.new("RGB", picture.size))
        )
    request = {
        "model": NAME, "messages": [{"role": "user", "content": content}], "max_tokens": 1,
        "logprobs": True, "top_logprobs": 20, "return_tokens_as_token_ids": True,
    }  # fmt: skip
    for kind, command in tuned.commands(tuned.release(out, "int8")).items():
        with vllm_server.running(command) as url:
            reply = httpx.post(f"{url}/v1/chat/completions", json=request, timeout=600).json()
        top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        ids = [int(each["token"].removeprefix("token_id:")) for each in top]
        off = torch.tensor([each["logprob"] for each in top]) - live[ids]
        assert off.abs().mean() < LIMITS[kind] * (without - live)[ids].abs().mean(), kind
