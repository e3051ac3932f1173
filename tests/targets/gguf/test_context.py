"""An attention window is kept in llama.cpp, or the context ends where it would begin to matter."""

import httpx
import pytest
import tiny

import weightship
from tests.targets.gguf import kit
from tests.targets.gguf.test_chats import printed
from tests.targets.gguf.test_families import GEMMA, TOKENIZERS
from weightship.checkpoints.formats.gguf_file import read_header
from weightship.storage.files import LocalFile
from weightship.targets.gguf import chat, context, ollama

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

WINDOW = 400  # It is longer than the probe, as a real one is.
SLIDING = {"sliding_window": WINDOW}
QWEN = {**SLIDING, "use_sliding_window": True, "max_window_layers": 1}
LLAMA_4 = {
    "attention_chunk_size": WINDOW, "num_hidden_layers": 4, "head_dim": 16, "num_local_experts": 2,
    "intermediate_size_mlp": 256,
}  # fmt: skip
FAMILIES = {
    "mistral": ("llama 2", SLIDING),
    "mixtral": ("llama 2", {**SLIDING, "num_local_experts": 2}),
    "phi3": ("llama 2", {**SLIDING, "original_max_position_embeddings": 512}),
    "qwen2": ("qwen", QWEN),
    "qwen3": ("qwen", QWEN),
    "llama4_text": ("bpe", LLAMA_4),
    "gemma2": ("gemma", GEMMA | SLIDING),
    "gemma3_text": ("gemma", GEMMA | SLIDING),
    "olmo3": ("bpe", {**SLIDING, "num_hidden_layers": 4}),
}
KEPT = ("gemma2", "gemma3_text", "olmo3")


def save(family, folder, **changes):
    kind, settings = FAMILIES[family]
    return kit.save_model(folder, family, TOKENIZERS[kind](folder), **settings | changes)


def context_length(release):
    entries = read_header(LocalFile(release.path / "gguf/chat-F16.gguf")).metadata
    return entries[f"{entries['general.architecture']}.context_length"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_window_is_kept_or_the_context_is_capped(family, tmp_path, out):
    release = kit.release(save(family, tmp_path / "base"), out)
    detail = kit.checks(release)["gguf attention window"].detail
    print(detail)
    is_told = any("take at most 400 tokens" in change for change in release.manifest.changes)
    if family in KEPT:
        assert (context_length(release), is_told) == (512, False)
        assert "with it cut to 8 in both" in detail
    else:
        assert (context_length(release), is_told) == (WINDOW, True)


def test_neither_server_goes_past_the_cap(tmp_path, out, monkeypatch):
    """The window is shorter than the probe, which must then end there too."""
    monkeypatch.setattr(ollama, "find_ollama", kit.ollama)
    base = kit.save_model_to_serve(tmp_path / "base", family="mistral", sliding_window=200)
    release = kit.release(base, out)
    assert printed(release, "llama-server")[-2:] == ["--ctx-size", "200"]
    assert "PARAMETER num_ctx 200" in (out / "gguf/Modelfile").read_text()
    request = {"model": "chat", "messages": [{"role": "user", "content": "bread " * 200}]}
    options = {"timeout": 300, "trust_env": False}
    with kit.llama_server(*printed(release, "llama-server")) as url:  # This asks for 512 tokens.
        answer = httpx.post(f"{url}/v1/chat/completions", json=request, **options).json()
    assert answer["error"]["n_ctx"] == 200
    request |= {"stream": False, "options": {"num_ctx": 512, "num_predict": 1, "num_thread": 1}}
    with kit.ollama_server(tmp_path / "home") as (url, run):
        run(*printed(release, "ollama"))
        answer = httpx.post(f"{url}/api/chat", json=request, **options).json()
    assert answer["prompt_eval_count"] <= 200


def test_a_lost_window_is_stopped_and_the_advice_helps(tmp_path, out, monkeypatch):
    monkeypatch.setattr(context, "_FIXED_WINDOWS", {})
    base = save("mistral", tmp_path / "base")
    advice = r"attends to all where transformers attends to 400(.|\n)*max_position_embeddings: 400"
    with pytest.raises(weightship.CheckFailed, match=advice):
        kit.release(base, out)
    assert context_length(kit.release(base, out, config={"max_position_embeddings": 400})) == 400


def test_a_cap_that_the_file_lacks_is_stopped(tmp_path, out, monkeypatch):
    right = chat.metadata
    monkeypatch.setattr(
        chat, "metadata", lambda *given: {k: v for k, v in right(*given).items() if v != WINDOW}
    )
    with pytest.raises(weightship.CheckFailed, match="loses the model's attention window"):
        kit.release(save("mistral", tmp_path / "base"), out)


def test_a_window_in_other_layers_is_stopped(tmp_path, out):
    """llama.cpp gives Gemma 2 a window in every second layer, whatever the config says."""
    layers = ["sliding_attention"] * 5 + ["full_attention"]
    with pytest.raises(weightship.CheckFailed, match="attention window in some layers"):
        kit.release(save("gemma2", tmp_path / "base", layer_types=layers), out)


def test_a_window_that_the_model_never_reads_is_none(tmp_path, out):
    copy = kit.save_model(tmp_path / "base")
    tiny.edit_json(copy / "config.json", sliding_window=WINDOW)
    release = kit.release(copy, out)
    assert (context_length(release), "gguf attention window" in kit.checks(release)) == (512, False)
