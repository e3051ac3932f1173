"""The card of onnx/ gives the trained model's answers, from raw input."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import task_models
import tiny
import tokenizers
import torch
import transformers
from architectures import tiny_model
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import weightship
from tests.targets.onnx import kit
from tests.targets.onnx.kit import LONG
from weightship.model_tasks.examples import picture, voice
from weightship.targets.onnx.runtime import import_onnxruntime

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parents[4] / "shared/samples/families"
TEXTS = ["A Short One.", "Hi", LONG]
PAIRS = [("Why?", "Because."), ("Who sails?", LONG), (LONG, "Short.")]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5, rtol=2e-5)


def proven(made):
    """Returns the card's variables, once every check has passed."""
    assert {check.status for check in kit.checks(made).values()} == {"passed"}
    return kit.run_card(made.path / "onnx")


def scores_of(entries):
    return [entry | {"score": pytest.approx(entry["score"], abs=1e-5)} for entry in entries]


def test_an_embedder(exported):
    checkpoint, made = exported("feature-extraction")
    card, trained = proven(made), SentenceTransformer(str(checkpoint))
    assert_close(card["answer"], trained.encode_query(["Why does bread rise?"]))
    assert_close(card["embed"](TEXTS, "document"), trained.encode_document(TEXTS))
    outputs = [each.name for each in card["session"].get_outputs()]
    assert outputs == ["last_hidden_state", "sentence_embedding"]
    uncut = card["tokenizer"](TEXTS, padding=True, return_tensors="np")
    assert_close(card["session"].run(None, dict(uncut))[1], trained.encode(TEXTS))


def test_an_embedder_with_every_setting(tmp_path):
    body = task_models.save_bert(tmp_path / "body", seed=0)
    tiny.edit_json(body / "tokenizer_config.json", do_lower_case=False, padding_side="left")
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    parts = [modules.Transformer(str(body)), modules.Pooling(32, modes, include_prompt=False)]
    SentenceTransformer(
        modules=[*parts, modules.Dense(6 * 32, 16), modules.LayerNorm(16)],
        prompts={"query": "ask: ", "document": "'```\n"},
        default_prompt_name="query",
        truncate_dim=10,
    ).save(str(folder := tmp_path / "model"), create_model_card=False)
    tiny.edit_json(folder / "sentence_bert_config.json", max_seq_length=24, do_lower_case=True)
    made, trained = kit.release(folder), SentenceTransformer(str(folder))

    card = proven(made)
    assert_close(card["embed"](TEXTS), trained.encode(TEXTS))
    assert_close(card["embed"](TEXTS, "document"), trained.encode_document(TEXTS))
    inputs = card["tokenizer"](TEXTS, padding=True, truncation=True, return_tensors="np")
    assert_close(card["session"].run(None, dict(inputs))[1], trained.encode(TEXTS, prompt=""))
    alone = tokenizers.Tokenizer.from_file(str(made.path / "onnx/tokenizer.json"))
    ids = [row.ids for row in alone.encode_batch(TEXTS)]
    assert ids == trained.preprocess(TEXTS)["input_ids"].tolist() and len(ids[0]) == 24


def test_a_reranker(exported):
    checkpoint, made = exported("text-ranking")
    card, trained = proven(made), CrossEncoder(str(checkpoint))
    assert_close(card["score"](PAIRS), trained.predict(PAIRS))
    uncut = card["tokenizer"](PAIRS, padding=True, return_tensors="np")
    logits, scores = card["session"].run(None, dict(uncut))
    assert_close(scores, trained.predict(PAIRS))
    assert_close(logits[:, 0], trained.predict(PAIRS, activation_fn=torch.nn.Identity()))


def test_a_decoder_that_ranks_by_yes_and_no_after_its_chat_template(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.chat_template += "{% if add_generation_prompt %}Verdict:{% endif %}"
    tokenizer.save_pretrained(body := tmp_path / "body")
    tiny.llama(vocab_size=262, num_hidden_layers=1, max_position_embeddings=96).save_pretrained(
        body
    )
    trained = CrossEncoder(str(body), prompts={"judge": "Judge."}, default_prompt_name="judge")
    trained[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    trained.save(str(tmp_path / "model"), create_model_card=False)
    assert_close(proven(kit.release(tmp_path / "model"))["score"](PAIRS), trained.predict(PAIRS))


def test_a_text_classifier(exported):
    checkpoint, made = exported("text-classification")
    trained = transformers.pipeline("text-classification", str(checkpoint))
    expected = trained(TEXTS, top_k=None, truncation=True)
    assert proven(made)["classify"](TEXTS) == list(map(scores_of, expected))


def test_a_reward_model_has_its_bias_and_takes_a_batch_with_no_padding_id(tmp_path):
    config = tiny.llama(pad_token_id=None, num_labels=1, num_hidden_layers=1).config
    config.score_offset = 0.75
    trained = transformers.LlamaForSequenceClassification(config).eval()
    tiny.save_base(folder := tmp_path / "model", trained)
    tiny.edit_json(folder / "tokenizer_config.json", pad_token=None, padding_side="left")
    made = kit.release(folder)
    card, tokenizer = proven(made), tiny.tokenizer()

    def reward(ids):
        return scores_of([{"label": "LABEL_0", "score": trained(**ids).logits.item() + 0.75}])

    chat = tokenizer.apply_chat_template(card["messages"], return_tensors="pt")
    assert card["answer"] == [reward(chat)]
    texts = ["Ends.</s>", "Goes on for longer"]
    assert card["classify"](texts) == [reward(tokenizer(t, return_tensors="pt")) for t in texts]
    assert "score_offset" not in tiny.read_json(made.path / "onnx/config.json")


def test_robertas_length_is_found_where_its_tokenizer_has_none(tmp_path):
    config = transformers.RobertaConfig(
        vocab_size=260, hidden_size=32, intermediate_size=48, num_hidden_layers=1, pad_token_id=0,
        num_attention_heads=4, max_position_embeddings=130, initializer_range=0.2,
        problem_type="multi_label_classification",
    )  # fmt: skip
    trained = transformers.RobertaForSequenceClassification(config).eval()
    card = proven(kit.release(tiny.save_base(tmp_path / "model", trained)))
    inputs = tiny.tokenizer()(LONG, truncation=True, max_length=129, return_tensors="pt")
    expected = trained(**inputs).logits.sigmoid()[0].tolist()
    assert_close([each["score"] for each in card["classify"]([LONG])[0]], sorted(expected)[::-1])


def test_a_token_classifier(exported):
    checkpoint, made = exported("token-classification")
    text = "Anna left 東京. " + LONG
    trained = transformers.pipeline("token-classification", str(checkpoint), ignore_labels=[])
    expected = [
        {key: token[key] for key in ("word", "entity", "start", "end")}
        | {"score": pytest.approx(token["score"], abs=1e-5)}
        for token in trained(text)
    ]
    assert proven(made)["label"](text) == expected


def classify_photo(made, tmp_path, photo):
    """The card reads photo.jpg from the folder in which it runs."""
    assert {check.status for check in kit.checks(made).values()} == {"passed"}
    folder = shutil.copytree(made.path / "onnx", tmp_path / "used")
    photo.save(folder / "photo.jpg")
    trained = transformers.pipeline("image-classification", str(made.path))
    assert kit.run_card(folder)["answer"] == scores_of(trained(str(folder / "photo.jpg")))


def test_an_image_classifier(exported, tmp_path):
    classify_photo(exported("image-classification")[1], tmp_path, picture(70, 50))


def test_a_graph_takes_every_size_that_its_processor_gives(tmp_path):
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=4, image_size=64, patch_size=8,
        initializer_range=0.2, id2label={0: "crane", 1: "heron", 2: "crane"},  # As in ImageNet.
    )  # fmt: skip
    transformers.Dinov2ForImageClassification(config).save_pretrained(folder := tmp_path / "model")
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 32}, do_center_crop=False)
    processor.save_pretrained(folder)
    classify_photo(kit.release(folder), tmp_path, picture(50, 170))


def test_a_speech_recogniser(exported):
    checkpoint, made = exported("automatic-speech-recognition")
    assert {check.status for check in kit.checks(made).values()} == {"passed"}
    card = kit.run_card(made.path / "onnx", sound=(sound := voice(0.8, 16_000)))
    trained = transformers.pipeline("automatic-speech-recognition", str(checkpoint))
    assert card["answer"] == trained(sound)["text"] != ""


def test_a_model_of_no_known_task_is_checked_on_shapes_alone(tmp_path):
    tiny_model("bert", num_hidden_layers=1).save_pretrained(tmp_path / "model")
    made = kit.release(tmp_path / "model")
    checks = kit.checks(made)
    assert checks["onnx in onnxruntime"].status == "passed"
    assert checks["onnx task examples"].detail == "the model has no known task"
    session = import_onnxruntime().InferenceSession(made.path / "onnx/model.onnx")
    inputs = [each.name for each in session.get_inputs()]
    assert inputs == ["input_ids", "attention_mask", "token_type_ids"]


def test_a_model_whose_users_call_fails_is_checked_on_shapes_alone(tmp_path):
    folder = task_models.save_image_classifier(tmp_path / "model")
    tiny.edit_json(folder / "preprocessor_config.json", size={"height": 48, "width": 48})
    checks = kit.checks(kit.release(folder))
    assert checks["onnx in onnxruntime"].status == "passed"
    assert checks["onnx task examples"].status == "not run"
    assert "does not answer the call of image-classification" in checks["onnx task examples"].detail


@pytest.mark.skipif(not SAMPLES.exists(), reason="the shared samples are absent")
@pytest.mark.parametrize("sample", ["reranker-as-onnx/final", "embedder-as-gguf/adapter"])
def test_the_samples(sample, tmp_path, monkeypatch):
    home, checkpoint = sample.split("/")
    monkeypatch.chdir(shutil.copytree(SAMPLES / home, tmp_path / home))
    made = kit.release(tmp_path / home / checkpoint)
    card = proven(made)
    if "score" in card:
        assert_close(card["score"](PAIRS), CrossEncoder(checkpoint).predict(PAIRS))
    else:
        assert_close(card["embed"](TEXTS), SentenceTransformer(str(made.path)).encode(TEXTS))


def save_routed(folder):
    body = task_models.save_bert(folder.with_name("body"))
    router = modules.Router.for_query_document([modules.Dense(32, 8)], [modules.Dense(32, 8)])
    parts = [modules.Transformer(str(body)), modules.Pooling(32), router]
    SentenceTransformer(modules=parts).save(str(folder), create_model_card=False)


def save_edited_embedder(name, **changes):
    return lambda folder: tiny.edit_json(task_models.save_embedder(folder) / name, **changes)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (save_routed, "Router picks modules for each input"),
        (
            save_edited_embedder("config_sentence_transformers.json", model_type="SparseEncoder"),
            "this SparseEncoder is neither",
        ),
        (save_edited_embedder("sentence_bert_config.json", query_length=8), "With query_length"),
        (
            lambda folder: tiny_model("whisper").save_pretrained(folder),
            "no encoder-decoder, and a WhisperForConditionalGeneration is one",
        ),
        (task_models.save_vision_chat, "builder has no LlavaForConditionalGeneration"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused_at_the_start(save, message, tmp_path):
    save(tmp_path / "model")
    with pytest.raises(weightship.InputError, match=message):
        kit.release(tmp_path / "model", tmp_path / "releases/out")
    assert not (tmp_path / "releases").exists()


def test_the_same_model_gives_the_same_bytes_with_no_local_path(exported, tmp_path):
    checkpoint, made = exported("text-ranking")
    again = kit.release(checkpoint, tmp_path / "again")
    assert again.manifest.id == made.manifest.id
    for path in filter(Path.is_file, (again.path / "onnx").rglob("*")):
        assert str(tmp_path).encode() not in path.read_bytes(), path.name
