"""Embedders and rerankers answer in llama-server and Ollama as in sentence-transformers."""

import dataclasses
import shlex
import shutil

import httpx
import numpy as np
import pytest
import task_models
import tiny
import torch
import transformers

import weightship
from tests.targets.gguf import kit, sentence_kit
from tests.targets.gguf.sentence_kit import LENGTH, gemma_layers, save_embedder, save_reranker
from weightship.targets.gguf import sentence_checks, target
from weightship.targets.gguf.sentence_models import SentenceKind

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

NOT_LIKE = "In llama-server, the F16 file does not answer like the saved model"
TEXT = "Where is the café? It costs $5."


@pytest.fixture(autouse=True)
def _without_ollama(monkeypatch):
    monkeypatch.setattr(sentence_checks, "find_ollama", lambda: None)


@pytest.fixture
def _with_ollama(monkeypatch, _without_ollama):
    program = kit.ollama()
    monkeypatch.setattr(sentence_checks, "find_ollama", lambda: program)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen") / "embedder"
    return save_embedder(folder, "qwen3", "lasttoken", prompts={"query": "Find:\n"})


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma") / "embedder"
    return save_embedder(folder, "gemma3_text", after=gemma_layers)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_reranker(tmp_path_factory.mktemp("roberta") / "reranker", "xlm-roberta")


def statuses(release):
    return {check.name: check.status for check in release.checks if check.output == "gguf"}


def printed_server(release):
    """Starts llama-server with the printed command, and nothing else but an address."""
    note = next(note for note in release.notes if "llama-server" in note)
    return kit.llama_server(*shlex.split(note.split("`")[1]), options="")


def error(found, expected):
    return np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected)


def loaded(folder, kind="SentenceTransformer"):
    import sentence_transformers

    return getattr(sentence_transformers, kind)(str(folder))


def text_of(tokens, tokenizer):
    texts = (" ".join(["a"] * count) for count in range(tokens))
    return next(text for text in texts if len(tokenizer.encode(text)) == tokens)


def word_pieces(**options):
    return transformers.BertTokenizer(vocab=task_models.word_pieces().get_vocab(), **options)


@pytest.mark.usefixtures("_with_ollama")
@pytest.mark.parametrize(
    ("family", "pooling", "in_ollama"),
    [
        ("distilbert", "cls", False),
        ("roberta", "mean", True),
        ("xlm-roberta", "cls", True),
        ("modernbert", "mean", False),
        ("llama", "mean", False),
        ("llama", "lasttoken", True),
        ("qwen2", "lasttoken", False),
    ],
)
def test_a_family_of_embedders(family, pooling, in_ollama, tmp_path, out):
    release = kit.release(save_embedder(tmp_path / "embedder", family, pooling), out)
    assert statuses(release) == {
        "gguf token ids": "passed",
        "gguf F16 in llama.cpp": "passed",
        "gguf F16 weights": "passed",
        "Ollama Modelfile": "passed" if in_ollama else "not run",
    }
    assert (release.path / "gguf/Modelfile").exists() == in_ollama


@pytest.mark.usefixtures("_with_ollama")
def test_a_bert_with_xlm_rs_tokenizer_and_an_added_word(tmp_path, out):
    tokenizer = sentence_kit.unigram()
    tokenizer.add_tokens(["zzyzx"])
    folder = save_embedder(tmp_path / "embedder", "bert", body={"tokenizer": tokenizer})
    assert set(statuses(kit.release(folder, out)).values()) == {"passed"}


@pytest.mark.usefixtures("_with_ollama")
def test_gemma_keeps_its_dense_layers_in_every_type(gemma, out):
    assert set(statuses(kit.release(gemma, out, ["Q8_0", "BF16"])).values()) == {"passed"}


@pytest.mark.usefixtures("_with_ollama")
def test_the_printed_commands_serve_a_decoder_up_to_its_length(qwen, out, tmp_path):
    release, embedder = kit.release(qwen, out), loaded(qwen)
    assert '`"Find:\\n"` (query)' in (release.path / "README.md").read_text()
    texts = [TEXT, "Find:\n" + TEXT, text_of(LENGTH, embedder.tokenizer)]
    expected = [embedder.encode(TEXT), embedder.encode_query(TEXT), embedder.encode(texts[2])]
    with printed_server(release) as url:
        found = httpx.post(f"{url}/v1/embeddings", json={"input": texts}).json()["data"]
        assert error([each["embedding"] for each in found], expected) < 5e-3
        assert httpx.post(f"{url}/v1/embeddings", json={"input": texts[2] + " a"}).is_error
    create = next(note for note in release.notes if " create " in note).split("`")[1]
    with kit.ollama_server(tmp_path / "home") as (url, run):
        run(*shlex.split(create))
        request = {"model": "chat", "input": [*texts, texts[2] + " b c d"]}
        *found, cut = httpx.post(f"{url}/api/embed", json=request, timeout=300).json()["embeddings"]
    assert error(found, expected) < 5e-3
    assert len(cut) == 64


def test_the_printed_command_serves_long_texts_and_keeps_a_vectors_length(tmp_path, out):
    body, reader = {"max_position_embeddings": 700}, {"max_seq_length": 600}
    folder = save_embedder(tmp_path / "long", "bert", after=lambda _: [], body=body, reader=reader)
    release, embedder = kit.release(folder, out), loaded(folder)
    assert "Ollama normalises every vector" in kit.checks(release)["Ollama Modelfile"].detail
    texts = [TEXT, *[text_of(600, embedder.tokenizer)] * 3]
    with printed_server(release) as url:
        found = httpx.post(f"{url}/v1/embeddings", json={"input": texts}, timeout=300).json()
        assert error([each["embedding"] for each in found["data"]], embedder.encode(texts)) < 5e-3
        assert httpx.post(f"{url}/v1/embeddings", json={"input": texts[1] + " a"}).is_error
    again = kit.release(folder, out)
    assert again.path == release.path
    assert [n for n in again.notes if "serve" in n] == [n for n in release.notes if "serve" in n]


def test_a_window_that_llama_cpp_loses_caps_the_length(tmp_path, out):
    body = {"use_sliding_window": True, "sliding_window": 100, "max_window_layers": 0}
    release = kit.release(save_embedder(tmp_path / "window", "qwen2", body=body), out)
    assert any("a text may have 100 tokens" in change for change in release.manifest.changes)


def test_the_printed_command_reranks(reranker, out):
    release, documents = kit.release(reranker, out), [TEXT, "No.", "The gas is off."]
    expected = loaded(reranker, "CrossEncoder").predict([("Where?", each) for each in documents])
    with printed_server(release) as url:
        request = {"query": "Where?", "documents": documents}
        results = httpx.post(f"{url}/v1/rerank", json=request).json()["results"]
    found = {each["index"]: each["relevance_score"] for each in results}
    np.testing.assert_allclose([found[index] for index in range(3)], expected, atol=5e-3)
    assert not (release.path / "gguf/Modelfile").exists()


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: save_reranker(folder, "roberta"),
        lambda folder: save_reranker(folder, "modernbert", classifier_pooling="mean"),
        lambda folder: sentence_kit.save_judge(folder, tie_word_embeddings=True),
        lambda folder: sentence_kit.save_judge(folder, tie_word_embeddings=False),
    ],
    ids=["roberta", "modernbert", "tied judge", "judge"],
)
def test_a_family_of_rerankers(save, tmp_path, out):
    assert set(statuses(kit.release(save(tmp_path / "reranker"), out)).values()) == {"passed"}


def bert(**options):
    return lambda folder: save_embedder(folder, "bert", **options)


def tanh_layer(modules):
    return [modules.Dense(64, 64)]


REFUSED = {
    "converter does not know MPNetModel": lambda folder: save_embedder(folder, "mpnet"),
    "pools by max": bert(pooling="max"),
    r"pools by \('cls', 'mean'\)": bert(pooling=("cls", "mean")),
    "Dense module, which llama.cpp runs only in a Gemma": bert(after=tanh_layer),
    "no bias, activation": lambda folder: save_embedder(folder, "gemma3_text", after=tanh_layer),
    "Pooling, LayerNorm": bert(after=lambda modules: [modules.LayerNorm(64)]),
    "'q: ' before every text": bert(prompts={"query": "q: "}, default_prompt_name="query"),
    "include_prompt": bert(include_prompt=False),
    "truncate_dim": bert(truncate_dim=32),
    "keeps capitals": bert(body={"tokenizer": word_pieces(do_lower_case=False)}),
    "do_lower_case": lambda folder: lowered(save_embedder(folder, "roberta")),
    "adds one token at each end": lambda folder: save_embedder(
        folder, "qwen3", body={"tokenizer": sentence_kit.qwen_bpe(kit.CHATML)}
    ),
    "its attention is causal": lambda folder: save_embedder(
        folder, "gemma3_text", body={"use_bidirectional_attention": False}
    ),
    "token types": lambda folder: save_reranker(folder, "bert"),
    "scores with DistilBert": lambda folder: save_reranker(folder, "distilbert"),
    "pools by the mean": lambda folder: save_reranker(folder, "modernbert"),
    "pass through Sigmoid": lambda folder: save_reranker(folder, "roberta", torch.nn.Sigmoid),
    "whose task is token-classification": task_models.save_token_classifier,
    "set task: feature-extraction": task_models.save_bert,
}


def lowered(folder):
    tiny.edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    return folder


@pytest.mark.parametrize("message", REFUSED)
def test_what_llama_cpp_would_serve_wrongly_is_refused(message, tmp_path, out, monkeypatch):
    monkeypatch.delattr(target.GgufTarget, "write")
    with pytest.raises(weightship.InputError, match=message):
        kit.release(REFUSED[message](tmp_path / "model"), out)


def test_each_kind_has_its_own_limit(qwen, base, out):
    with pytest.raises(weightship.InputError, match=r"set gguf\.max_error"):
        kit.release(qwen, out, gguf={"max_kl": {"Q8_0": 0.1}})
    with pytest.raises(weightship.InputError, match=r"set gguf\.max_kl"):
        kit.release(base, out, gguf={"max_error": {"Q8_0": 0.1}})
    kit.release(qwen, out, ["Q8_0"])
    with pytest.raises(weightship.CheckFailed, match="The Q8_0 file has lost too much"):
        kit.release(qwen, out, gguf={"max_error": {"Q8_0": 0.001}})


@pytest.fixture
def misread(monkeypatch):
    """Plants a fault in the exporter's reading, which the check is given too."""

    def plant(edit):
        right = SentenceKind.serving_of
        monkeypatch.setattr(SentenceKind, "serving_of", lambda *given: edit(right(*given)))

    return plant


def entries(**changed):
    prefixed = {
        ("{arch}." if key == "pooling_type" else "tokenizer.ggml.") + key: value
        for key, value in changed.items()
    }
    return lambda serving: dataclasses.replace(serving, metadata={**serving.metadata, **prefixed})


def without(field):
    return lambda serving: dataclasses.replace(serving, **{field: {}})


def unnormalised(serving):
    return dataclasses.replace(serving, options=(*serving.options, "--embd-normalize", "-1"))


def small_batches(serving):
    return dataclasses.replace(serving, options=(*serving.options, "--ubatch-size", "128"))


@pytest.mark.parametrize(
    ("model", "edit", "message"),
    [
        ("qwen", entries(pooling_type=1), NOT_LIKE),
        ("qwen", entries(add_eos_token=False), r"does not tokenize(.|\n)*<\|endoftext\|>"),
        ("qwen", unnormalised, NOT_LIKE),
        ("gemma", without("converter_settings"), NOT_LIKE),
        ("gemma", small_batches, "too large to process"),
    ],
    ids=["other pooling", "no EOS", "other normalisation", "no Dense", "too short"],
)
def test_a_misread_embedder_is_stopped(model, edit, message, misread, out, request):
    misread(edit)
    with pytest.raises(weightship.CheckFailed, match=message):
        kit.release(request.getfixturevalue(model), out)


def test_a_lost_separator_is_stopped(reranker, misread, out):
    template = {"tokenizer.chat_template.rerank": "<s>{query}</s>{document}</s>"}
    misread(lambda right: dataclasses.replace(right, metadata=right.metadata | template))
    with pytest.raises(weightship.CheckFailed, match="does not tokenize"):
        kit.release(reranker, out)


def test_a_lost_head_is_stopped(reranker, misled, out):
    def behead(tensors):
        del tensors["classifier.out_proj.weight"], tensors["classifier.out_proj.bias"]

    misled(lambda folder: tiny.edit_tensors(folder / "model.safetensors", behead))
    with pytest.raises(weightship.CheckFailed, match=NOT_LIKE):
        kit.release(reranker, out)


@pytest.mark.parametrize(
    ("size", "message"),
    [(2e-3, rf"{NOT_LIKE}.* off by 0\.0"), (2e-6, "does not hold these tensors")],
)
def test_a_lost_light_adapter_is_stopped(size, message, qwen, misled, out, tmp_path):
    import peft

    torch.manual_seed(0)
    body = transformers.AutoModel.from_pretrained(qwen)
    tuned = peft.get_peft_model(body, peft.LoraConfig(r=4, target_modules="all-linear"))
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=size)
    tuned.save_pretrained(tmp_path / "light")
    misled(lambda folder: shutil.copy(qwen / "model.safetensors", folder))
    with pytest.raises(weightship.CheckFailed, match=message):
        kit.release(tmp_path / "light", out, base=str(qwen))


@pytest.mark.usefixtures("_with_ollama")
def test_what_only_ollama_gets_wrong_is_stopped(tmp_path, misread, out):
    """Its own WordPiece keeps accents, which is why BERT gets no Modelfile."""
    misread(lambda serving: dataclasses.replace(serving, no_modelfile=None))
    with pytest.raises(weightship.CheckFailed, match=r"Ollama reads \d+ tokens for 'Anna"):
        kit.release(save_embedder(tmp_path / "bert", "bert"), out)


def test_without_ollama_the_release_is_held(qwen, out):
    assert kit.checks(kit.release(qwen, out))["Ollama Modelfile"].needs.runtime == "Ollama"
