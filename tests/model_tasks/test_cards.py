"""The code on a release's card runs, and gives what the trained model gives its users."""

import re

import pytest
import sentence_transformers
import soundfile
import task_models
import tiny
import torch
import transformers
from huggingface_hub import ModelCard

from weightship.model_tasks.examples import picture, voice

QUESTION, DOCUMENTS = "Why does bread rise?", ["Yeast gives off gas.", "The ferry leaves at nine."]


def reply(model, processor, content):
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
    )  # fmt: skip
    new = model.generate(**inputs, max_new_tokens=64)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(new, skip_special_tokens=True)


def similarities(body, base):
    embedder = sentence_transformers.SentenceTransformer(base)
    embedder[0].model = body
    queries = embedder.encode([QUESTION], prompt="query: ")
    return embedder.similarity(queries, embedder.encode(DOCUMENTS, prompt="passage: "))


def scores(classifier, base):
    reranker = sentence_transformers.CrossEncoder(base)
    reranker[0].model = classifier
    return reranker.predict([(QUESTION, document) for document in DOCUMENTS])


def pipeline(task, model, base):
    loaded = transformers.pipeline(task, base)
    loaded.model = model
    return loaded


# What the live model answers to the card's own input. Each takes that model, and its base's folder.
TRAINED = {
    "text-generation": lambda model, base: reply(model, tiny.tokenizer(), QUESTION),
    "image-text-to-text": lambda model, base: reply(
        model,
        transformers.AutoProcessor.from_pretrained(base),
        [{"type": "image", "path": "photo.jpg"}, {"type": "text", "text": "What is this?"}],
    ),
    "feature-extraction": similarities,
    "text-ranking": scores,
    "text-classification": lambda *given: pipeline("text-classification", *given)(
        QUESTION, top_k=None
    ),
    "token-classification": lambda *given: pipeline("token-classification", *given)(
        "Anna left Zürich for São Paulo.", aggregation_strategy="simple"
    ),
    "image-classification": lambda *given: pipeline("image-classification", *given)("photo.jpg"),
    "automatic-speech-recognition": lambda *given: pipeline("automatic-speech-recognition", *given)(
        soundfile.read("speech.wav", dtype="float32")[0]
    )["text"],
}


@pytest.fixture(autouse=True)
def _inputs_that_cards_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(50, 40).save("photo.jpg")
    soundfile.write("speech.wav", voice(1, 16000), 16000)


def answer_of_card(release):
    code = re.search("```python\n(.*?)```", (release.path / "README.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(code.replace('folder = "."', f"folder = {str(release.path)!r}"), names)
    return names["answer"]


def assert_same(found, expected):
    assert len(expected)
    if isinstance(expected, str):
        assert found == expected
    elif isinstance(expected, list):
        assert found == [pytest.approx(each, abs=1e-4) for each in expected]
    else:
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("merge", [True, False], ids=["merged", "adapter"])
@pytest.mark.parametrize("task", TRAINED)
def test_card_gives_the_trained_answer(task, merge, tmp_path):
    base = task_models.SAVE[task](tmp_path / "base")
    live = tiny.adapt(tiny.load(base), seed=2, target_modules=r".*\.(value|v_proj)")
    live.save_pretrained(tmp_path / "run", save_embedding_layers=False)
    release = tiny.release(tmp_path / "run", tmp_path / "out", lora={"merge": merge})
    assert_same(answer_of_card(release), TRAINED[task](live.get_base_model(), str(base)))
    assert ModelCard.load(release.path / "README.md").data.pipeline_tag == task


@pytest.mark.parametrize("merge", [True, False], ids=["merged", "adapter"])
def test_card_of_an_embedder_that_was_trained_as_a_decoder(merge, tmp_path):
    """Its adapter's tensors have the decoder's prefix, which the embedder's body lacks."""
    from sentence_transformers.sentence_transformer import modules

    base = tiny.save_base(tmp_path / "base")
    parts = [modules.Transformer(str(base)), modules.Pooling(32, "lasttoken")]
    embedder = sentence_transformers.SentenceTransformer(modules=parts, prompts=task_models.PROMPTS)
    embedder.save(str(base), create_model_card=False)
    live = tiny.save_adapter(tmp_path / "run", tiny.save_base(base))
    release = tiny.release(tmp_path / "run", tmp_path / "out", lora={"merge": merge})
    assert_same(answer_of_card(release), similarities(live.get_base_model().model, str(base)))


def test_card_of_a_reward_model_adds_its_bias(tmp_path):
    score = task_models.save_reward_model(tmp_path / "run")
    release = tiny.release(tmp_path / "run", tmp_path / "out", value_head="reward")
    chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": DOCUMENTS[0]}]
    ids = tiny.tokenizer().apply_chat_template(chat)["input_ids"]
    assert answer_of_card(release) == pytest.approx(score(ids), abs=1e-5)
