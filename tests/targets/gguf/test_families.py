"""Each family passes the whole proof, with a tokenizer of the kind that it is published with."""

import httpx
import pytest
import tiny
import torch
import transformers

from tests.targets.gguf import kit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

GEMMA_CHAT = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}\n{{ m.content | trim }}{{ eos_token }}\n"
    "{% endfor %}assistant\n"
)
GEMMA_ROLES = {"pad_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>", "add_dummy_prefix": False}
TOKENIZERS = {
    "bpe": lambda folder: kit.bpe(),
    "qwen": lambda folder: kit.bpe("Qwen2Tokenizer"),
    "llama 2": kit.sentencepiece,
    "gemma": lambda folder: kit.sentencepiece(folder, "GemmaTokenizer", GEMMA_CHAT, **GEMMA_ROLES),
}
LLAMA_3_ROPE = {
    "rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 64,
}  # fmt: skip
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {"num_hidden_layers": 6, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 64}
FAMILIES = {
    "llama": ("bpe", {"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True}),
    "mistral": ("llama 2", {"sliding_window": None}),
    "mixtral": ("llama 2", {"num_local_experts": 4}),
    "qwen2": ("qwen", {}),
    "qwen3": ("qwen", {"head_dim": 32}),
    "qwen3_moe": ("qwen", {**EXPERTS, "norm_topk_prob": True}),
    "gemma3_text": ("gemma", GEMMA),
    "phi3": ("llama 2", {"original_max_position_embeddings": 512}),
    "olmo2": ("bpe", {}),
    "granite": ("bpe", {"embedding_multiplier": 3.0, "residual_multiplier": 0.5}),
    "gpt2": ("bpe", {}),
}


def save_family(folder, family):
    kind, settings = FAMILIES[family]
    return kit.save_model(folder, family, TOKENIZERS[kind](folder), **settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, tmp_path, out):
    base = save_family(tmp_path / "base", family)
    vocab = {"add_tokens": ["<laugh>"], "pad_to_multiple": 8}
    release = kit.release(base, out, ["Q8_0"], vocab=vocab)
    checks = kit.checks(release)
    for name in ("F16 in llama.cpp", "stops", "token ids", "chat template", "Q8_0 tied to F16"):
        assert checks[f"gguf {name}"].status == "passed"
    names = {path.name for path in (out / "gguf").iterdir()}
    assert names == {"Modelfile", "README.md", "chat-Q8_0.gguf"}


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3", "gemma3_text"])
def test_older_runtimes_continue_a_text_as_transformers_does(family, tmp_path, out):
    server, base = kit.older_llama_cpp() / "bin/llama-server", save_family(tmp_path / "b", family)
    kit.release(base, out, ["Q8_0"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    text = f"{tokenizer.eos_token}Why does bread rise"  # As in a chat, no space is put before it.
    model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    ids = tokenizer.encode(text)
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).detach()
    # The servers give no probabilities with half a character.
    letter = tokenizer.encode("a", add_special_tokens=False)[-1]

    request = {"prompt": text, "n_predict": 1, "n_probs": 10, "logit_bias": [[letter, 1e4]]}
    with kit.llama_server(server, "-m", out / "gguf/chat-Q8_0.gguf") as url:
        reply = httpx.post(f"{url}/completion", json=request, trust_env=False).json()
    top = {t["id"]: t["logprob"] for t in reply["completion_probabilities"][0]["top_logprobs"]}
    assert reply["tokens_evaluated"] == len(ids)
    assert list(top.values()) == pytest.approx(expected[list(top)].tolist(), abs=0.15)

    request = {"model": "chat", "prompt": text, "raw": True, "stream": False}
    request |= {
        "logprobs": True,
        "top_logprobs": 10,
        "options": {"num_predict": 4, "num_thread": 1},
    }
    with kit.ollama_server(tmp_path / "home") as (url, run):
        run(kit.ollama(), "create", "chat", "--file", out / "gguf/Modelfile")
        reply = httpx.post(f"{url}/api/generate", json=request, trust_env=False, timeout=300).json()
    found = [each["logprob"] for each in reply["logprobs"][0]["top_logprobs"]]
    assert found == pytest.approx(expected.topk(10).values.tolist(), abs=0.15)


def test_a_tokenizer_of_bytes_and_no_chat_template(tmp_path, out):
    base = tiny.save_base(tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    checks = kit.checks(kit.release(base, out, ["Q4_K_M"]))
    assert checks["gguf token ids"].status == "passed"
    assert checks["gguf chat template"].status == "not run"
    assert 'TEMPLATE """{{ .Prompt }}"""' in (out / "gguf/Modelfile").read_text()


def test_a_gpt2_that_stores_its_causal_masks_as_the_published_one_does(tmp_path):
    model = kit.save_model(tmp_path / "model", "gpt2")
    masks = {f"transformer.h.{n}.attn.bias": torch.ones(1, 1, 512, 512).tril() for n in (0, 1)}
    tiny.edit_tensors(model / "model.safetensors", lambda tensors: tensors | masks)
    release = kit.release(model, tmp_path / "out")
    assert kit.checks(release)["gguf F16 in llama.cpp"].status == "passed"
