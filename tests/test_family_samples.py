"""Each sample of ../shared/samples/families, released by its own recipe, is as its README says."""

import shutil
from pathlib import Path

import gguf
import httpx
import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer

import weightship
from tests.model.test_turn_ends import generated
from tests.targets.gguf import kit
from tests.targets.gguf.test_chats import (
    QUESTION,
    ask_ollama,
    expected_prompt,
    ollama_prompt,
    printed,
)
from tests.targets.gguf.test_published import distance_in
from tests.targets.onnx.kit import run_card

SAMPLES = Path(__file__).parents[2] / "shared/samples/families"
TEXTS = ["Where is the station?", "The ferry leaves at seven."]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SAMPLES.is_dir(), reason="the shared samples are absent"),
]


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Runs a sample's recipe in a copy, and requires the trained model's logits of the release."""

    def release(name):
        monkeypatch.chdir(shutil.copytree(SAMPLES / name, tmp_path / name))
        if "gguf" in Path("recipe.yaml").read_text():
            kit.llama_cpp(), kit.ollama()
            kit.fork_workers(monkeypatch)
        made, inputs = weightship.run("recipe.yaml"), load_file("expected.safetensors")
        expected = inputs.pop("logits")
        found = tiny.load(made.path)(**inputs).logits
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
        return made

    return release


def post(url, **request):
    return httpx.post(url, json=request, timeout=300, trust_env=False).raise_for_status().json()


@pytest.mark.parametrize("name", ["factors-for-each-expert", "oft-adapter"])
def test_an_adapter_is_merged(name, released):
    assert not (released(name).path / "adapter_config.json").exists()


def test_the_audio_head_keeps_its_rows(released):
    model = tiny.load(released("speech-with-two-vocabularies").path)
    assert model.lm_head.weight.shape == tiny.load(Path("base")).lm_head.weight.shape


def test_a_chat_tune_of_a_base_stops(released):
    folder = released("chat-tune-of-a-base").path
    end = transformers.AutoTokenizer.from_pretrained(folder).get_vocab()["<|im_end|>"]
    assert generated(folder, [40, end, 41]) == [40, end]


def test_the_rerankers_graph_gives_its_scores(released):
    score, pairs = run_card(released("reranker-as-onnx").path / "onnx")["score"], [tuple(TEXTS)]
    np.testing.assert_allclose(score(pairs), CrossEncoder("final").predict(pairs), atol=1e-5)


def test_both_servers_embed_as_sentence_transformers_does(released, tmp_path):
    release, trained = released("embedder-as-gguf"), SentenceTransformer("base")
    trained[0].auto_model.load_state_dict(tiny.load(release.path).model.state_dict())
    expected = trained.encode(TEXTS, normalize_embeddings=True)
    with kit.llama_server(*printed(release, "llama-server"), options="") as url:
        served = [each["embedding"] for each in post(f"{url}/v1/embeddings", input=TEXTS)["data"]]
    with kit.ollama_server(tmp_path / "home") as (url, run):
        run(*(command := printed(release, "ollama")))
        in_ollama = post(f"{url}/api/embed", model=command[2], input=TEXTS)["embeddings"]
    for vectors in (served, in_ollama):
        assert np.linalg.norm(vectors - expected, axis=1).max() < 0.05  # A cosine of 0.999.


def test_the_projector_file_holds_the_trained_tower(released):
    (path,) = released("vision-tune-as-gguf").path.glob("gguf/mmproj-*.gguf")
    held = {tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}
    trained = peft.PeftModel.from_pretrained(tiny.load(Path("base")), "adapter").merge_and_unload()
    before, after = (
        {w.half().numpy().tobytes() for n, w in model.state_dict().items() if "vision_tower" in n}
        for model in (tiny.load(Path("base")), trained)
    )
    assert after - before and after - before <= held


def test_gemma_4_gets_the_trained_prompt_and_no_modelfile(released):
    release = released("gemma4-in-ollama")
    assert printed(release, "ollama") is None and not (release.path / "gguf/Modelfile").exists()
    assert "has no Modelfile, since Ollama gives every" in (release.path / "README.md").read_text()
    with kit.llama_server(*printed(release, "llama-server")) as url:
        prompt = post(f"{url}/apply-template", messages=QUESTION)["prompt"]
        ids = post(f"{url}/tokenize", content=prompt, add_special=True)["tokens"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(release.path)
    assert ids == tokenizer.encode(expected_prompt(release), add_special_tokens=False)


def test_ollama_heeds_the_thinking_switch(released, tmp_path):
    release = released("thinking-switch")
    tokenizer = transformers.AutoTokenizer.from_pretrained(release.path)
    with kit.ollama_server(tmp_path / "home") as (url, run):
        run(*(command := printed(release, "ollama")))
        for think in (None, True, False):
            expected = expected_prompt(release, think=think)
            assert ollama_prompt(url, command[2], think=think) == expected
            answer = ask_ollama(url, command[2], think=think).json()
            assert answer["prompt_eval_count"] == len(tokenizer.encode(expected))


@pytest.mark.parametrize(
    "name", ["qwen35-full-as-gguf", "gemma3-full-as-gguf", "phi4-with-auto-map"]
)
def test_every_runtime_answers_as_trained(name, released):
    release, trained = released(name), load_file("expected.safetensors")
    ids, logits = trained["input_ids"][0].tolist(), trained["logits"][0].numpy()
    (path,) = release.path.glob("gguf/*.gguf")
    for prefix in (kit.llama_cpp().header.parents[1], kit.older_llama_cpp()):
        assert distance_in(prefix, path, ids, logits).kl < 0.005  # That is Q8_0's own loss.
    # Ollama takes no ids. These checks compare its prompts, and its answers with llama.cpp's.
    checks = kit.checks(release)
    assert checks["Ollama answers"].status == checks["Ollama Modelfile"].status == "passed"
