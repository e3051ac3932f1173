"""In the real vLLM, embedders and rerankers answer as they do in sentence-transformers."""

import httpx
import numpy as np
import pytest
import task_models
import tiny
import torch
import transformers
import vllm_server
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import weightship
from tests.support import families
from tests.support.vllm_families import NAME, printed_commands

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick"), pytest.mark.xdist_group("vllm")]

TEXTS = ["Why does bread rise?", "Yeast gives off gas.", "The ferry leaves at nine."]
PAIRS = [(TEXTS[0], text) for text in TEXTS]
PAIR_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}Answer:{% endif %}"
)
EXACT, ROUNDED = 1e-4, 0.1


def save_decoder(folder, template=None, family="qwen3"):
    families.save_base(folder, family)
    (folder / "chat_template.jinja").unlink()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"] * (family == "qwen3"))
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(folder, *after, template=None, **settings):
    body = modules.Transformer(str(save_decoder(folder.with_name("body"), template)))
    live = SentenceTransformer(modules=[body, *after], **settings)
    live.save(str(folder), create_model_card=False)
    return live


def release(model, out, task, **recipe):
    return tiny.release(model, out, name=NAME, task=task, **recipe)


def int8_command(model, out, task):
    (command,) = printed_commands(release(model, out, task, compressed={"schemes": "int8"}))
    return command


def plain_command(model, out, task):
    """For a BERT, whose heads must be wide enough for vLLM's kernel."""
    options = f"--served-model-name {NAME} --dtype float32 --max-model-len 64".split()
    return ["vllm", "serve", release(model, out, task).path, *options]


def post(url, path, **request):
    reply = httpx.post(url + path, json={"model": NAME, **request}, timeout=600)
    return reply.raise_for_status().json()


def embeddings(command, request=lambda text: {"input": text}):
    with vllm_server.running(command) as url:
        return [post(url, "/v1/embeddings", **request(t))["data"][0]["embedding"] for t in TEXTS]


def scores(command):
    with vllm_server.running(command) as url:
        results = post(url, "/v1/rerank", query=TEXTS[0], documents=TEXTS)["results"]
    return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]


def error(found, expected):
    return np.linalg.norm(np.array(found) - expected) / np.linalg.norm(expected)


def test_an_encoder_with_a_dense_layer(tmp_path, out):
    model = task_models.save_embedder(tmp_path / "model")
    tiny.edit_json(model / "config.json", num_attention_heads=2)
    expected = SentenceTransformer(str(model)).encode(TEXTS)
    command = plain_command(model, out, "feature-extraction")
    assert error(embeddings(command), expected) < EXACT
    tiny.edit_json(out / "1_Pooling/config.json", pooling_mode="cls")
    assert error(embeddings(command), expected) > ROUNDED


def test_a_cross_encoder_keeps_its_activation(tmp_path, out):
    model = task_models.save_reranker(tmp_path / "model", activation_fn=torch.nn.Identity())
    tiny.edit_json(model / "config.json", num_attention_heads=2)
    expected = CrossEncoder(str(model)).predict(PAIRS)
    command = plain_command(model, out, "text-ranking")
    assert error(scores(command), expected) < EXACT
    tiny.edit_json(out / "config.json", sentence_transformers={})
    assert error(scores(command), expected) > ROUNDED


def test_a_decoder_whose_vectors_are_cut(tmp_path, out):
    live = save_embedder(tmp_path / "model", modules.Pooling(64, "mean"), truncate_dim=32)
    command = int8_command(tmp_path / "model", out, "feature-extraction")
    assert error(embeddings(command), live.encode(TEXTS)) < ROUNDED


def test_a_decoder_that_embeds_within_its_chat_template(tmp_path, out):
    model = families.save_base(tmp_path / "model", "qwen3")
    expected = SentenceTransformer(str(model)).encode(TEXTS)
    command = int8_command(model, out, "feature-extraction")
    assert "send vLLM `messages`" in (out / "int8/README.md").read_text()
    found = embeddings(command, lambda text: {"messages": [{"role": "user", "content": text}]})
    assert error(found, expected) < ROUNDED
    with vllm_server.running(command) as url:
        assert weightship.verify(out, server=url)[-1].name == "server answers"


def test_a_classifier_that_was_trained_by_regression(tmp_path, out):
    model = save_decoder(tmp_path / "model")
    padding = transformers.AutoTokenizer.from_pretrained(model).pad_token_id
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_pretrained(
        model, num_labels=1, pad_token_id=padding, problem_type="regression"
    ).save_pretrained(model)
    expected = CrossEncoder(str(model)).predict(PAIRS)
    assert error(scores(int8_command(model, out, "text-ranking")), expected) < ROUNDED


def test_a_decoder_that_answers_yes_or_no(tmp_path, out):
    model = save_decoder(tmp_path / "model", PAIR_TEMPLATE.removeprefix("{{ bos_token }}"))
    expected = CrossEncoder(str(model)).predict(PAIRS)
    assert error(scores(int8_command(model, out, "text-ranking")), expected) < ROUNDED


def test_a_template_with_a_prompt_variables_and_bos(tmp_path, out):
    from sentence_transformers.cross_encoder.modules import LogitScore

    body = modules.Transformer(
        str(save_decoder(tmp_path / "body", PAIR_TEMPLATE, "gemma2")),
        transformer_task="text-generation",
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )
    live = CrossEncoder(
        modules=[body, LogitScore(300)], prompts={"judge": "Judge 🙂"}, default_prompt_name="judge",
        activation_fn=torch.nn.Identity(),
    )  # fmt: skip
    live.save(str(tmp_path / "model"), create_model_card=False)
    command = int8_command(tmp_path / "model", out, "text-ranking")
    assert error(scores(command), live.predict(PAIRS)) < ROUNDED


@pytest.mark.parametrize(
    ("after", "why"),
    [
        ([modules.Pooling(64, "weightedmean")], "not by weightedmean"),
        ([modules.Pooling(64, "mean", include_prompt=False)], "leave the prompt out"),
        ([modules.Pooling(64), modules.Normalize(), modules.Dense(64, 8)], "in that order"),
        ([modules.Pooling(64), modules.Dense(64, 64, use_residual=True)], "residual"),
    ],
)
def test_what_vllm_would_leave_out_is_refused(after, why, tmp_path, out):
    save_embedder(tmp_path / "model", *after, prompts=task_models.PROMPTS)
    with pytest.raises(weightship.InputError, match=f"vLLM would answer otherwise.*{why}"):
        release(tmp_path / "model", out, "feature-extraction", compressed=True)
    assert not out.exists()
