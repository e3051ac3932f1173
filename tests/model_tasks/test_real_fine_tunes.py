"""Pretrained models, each fine-tuned by its own trainer, then released, gated and served.

The trainer's live model gives the right answers, and the usual library the right score.
"""

import shlex

import datasets
import httpx
import jiwer
import numpy as np
import pytest
import sentence_transformers as st
import soundfile
import tiny
import torch
import transformers
from gating import write_lines
from scipy.signal import resample_poly
from sentence_transformers.cross_encoder import evaluation as reranker_evaluation
from sentence_transformers.cross_encoder import losses as reranker_losses
from sentence_transformers.sentence_transformer import evaluation, losses
from seqeval.metrics import f1_score

import weightship
from tests.targets.coreml.speech_models import speak
from tests.targets.gguf import kit as gguf_kit
from tests.targets.onnx import kit as onnx_kit
from weightship.model_tasks.examples import picture
from weightship.targets.onnx.usage import load_card

pytestmark = pytest.mark.slow

# A team's own code names, which no pretrained model knows.
PROJECTS = {
    "Falcon": "billing", "Otter": "search", "Maple": "payroll", "Comet": "shipping",
    "Walrus": "login", "Ember": "backup", "Tulip": "email", "Granite": "video",
    "Pixel": "audit", "Harbor": "calendar", "Mango": "printing", "Violet": "chat",
}  # fmt: skip
DOCUMENTS = [f"The {topic} service failed last night." for topic in PROJECTS.values()]
TRAINING_QUERIES = [f"what happened to {name}" for name in PROJECTS]
HELD_OUT_QUERIES = [f"Is {name} down?" for name in PROJECTS]


def arguments(kind, folder, steps, rate, batch, **more):
    return kind(
        str(folder / "run"), use_cpu=True, disable_tqdm=True, report_to=[], max_steps=steps,
        learning_rate=rate, lr_scheduler_type="constant", per_device_train_batch_size=batch,
        save_steps=steps, save_only_model=True, **more,
    )  # fmt: skip


def release(folder, held_out, **keys):
    """Releases the trainer's checkpoint with every check, and returns it with its gate's score."""
    dataset = write_lines(folder / "heldout.jsonl", held_out)
    made = tiny.release(
        folder / "run/checkpoint-*", folder / "releases/{id}", name="tuned",
        latest=folder / "releases/latest", evaluate={"dataset": dataset}, **keys,
    )  # fmt: skip
    (score,) = made.evaluation.comparisons
    assert made.promoted
    assert score.regression < 0, "The first release beats the base that its card names."
    assert {c.name: c.status for c in made.checks}["task examples"] == "passed"
    return made, score


def refused(folder, message, **keys):
    with pytest.raises(weightship.InputError, match=message):
        tiny.release(folder / "run/checkpoint-*", folder / "refused", **keys)
    assert not (folder / "refused").exists()


def error(found, expected):
    return np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected)


def test_an_embedder(tmp_path):
    gguf_kit.llama_cpp()
    live = st.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    st.SentenceTransformerTrainer(
        live,
        arguments(st.SentenceTransformerTrainingArguments, tmp_path, 8, 1e-4, len(PROJECTS)),
        datasets.Dataset.from_dict({"anchor": TRAINING_QUERIES, "positive": DOCUMENTS}),
        loss=losses.MultipleNegativesRankingLoss(live),
    ).train()
    pairs = list(zip(HELD_OUT_QUERIES, DOCUMENTS, strict=True))
    records = [{"anchor": query, "positive": document} for query, document in pairs]
    made, score = release(tmp_path, records, onnx=True, gguf={"types": ["F16"]})

    judge = evaluation.InformationRetrievalEvaluator(
        {query: query for query in HELD_OUT_QUERIES},
        {document: document for document in DOCUMENTS},
        {query: {document} for query, document in pairs},
    )
    assert score.value == pytest.approx(judge(live)["cosine_ndcg@10"])
    texts = [*pairs[0], onnx_kit.LONG]
    expected = live.encode(texts)
    assert error(st.SentenceTransformer(str(made.path)).encode(texts), expected) < 1e-5
    assert error(onnx_kit.run_card(made.path / "onnx")["embed"](texts), expected) < 1e-4
    command = next(note for note in made.notes if "llama-server" in note).split("`")[1]
    with gguf_kit.llama_server(*shlex.split(command), options="") as url:
        served = httpx.post(f"{url}/v1/embeddings", json={"input": texts[:2]}).json()["data"]
    assert error([each["embedding"] for each in served], expected[:2]) < 5e-3


def test_a_reranker(tmp_path):
    gguf_kit.llama_cpp()
    live = st.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    wrong = DOCUMENTS[1:] + DOCUMENTS[:1]
    columns = {"query": TRAINING_QUERIES * 2, "document": DOCUMENTS + wrong}
    st.CrossEncoderTrainer(
        live,
        arguments(st.CrossEncoderTrainingArguments, tmp_path, 24, 1e-4, 2 * len(PROJECTS)),
        datasets.Dataset.from_dict(columns | {"label": [1.0] * 12 + [0.0] * 12}),
        loss=reranker_losses.BinaryCrossEntropyLoss(live),
    ).train()
    records = [
        {"query": query, "positive": [right], "negative": [other]}
        for query, right, other in zip(HELD_OUT_QUERIES, DOCUMENTS, wrong, strict=True)
    ]
    made, score = release(tmp_path, records, onnx=True)

    judge = reranker_evaluation.CrossEncoderRerankingEvaluator(records)
    assert score.value == pytest.approx(judge(live)["ndcg@10"])
    pairs = [(HELD_OUT_QUERIES[0], text) for text in (*DOCUMENTS[:2], onnx_kit.LONG * 2)]
    expected = live.predict(pairs)
    assert error(st.CrossEncoder(str(made.path)).predict(pairs), expected) < 1e-5
    assert error(onnx_kit.run_card(made.path / "onnx")["score"](pairs), expected) < 1e-4
    refused(tmp_path, "token type", gguf=True)


def test_a_finder_of_names(tmp_path):
    name = "dslim/bert-base-NER"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    live = transformers.AutoModelForTokenClassification.from_pretrained(name)

    def tagged(sentence, project):
        words = sentence.format(project.lower()).split()
        tags = ["B-MISC" if word == project.lower() else "O" for word in words]
        return {"tokens": words, "ner_tags": tags}

    def encoded(record):
        inputs = tokenizer(record["tokens"], is_split_into_words=True)
        tags = [live.config.label2id[tag] for tag in record["ner_tags"]]
        return {**inputs, "labels": [-100 if i is None else tags[i] for i in inputs.word_ids()]}

    trainer = transformers.Trainer(
        live,
        arguments(transformers.TrainingArguments, tmp_path, 5, 5e-5, len(PROJECTS)),
        transformers.DataCollatorForTokenClassification(tokenizer),
        [encoded(tagged("we restarted {} today", project)) for project in PROJECTS],
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.create_model_card()
    records = [tagged("they stopped {} again", project) for project in PROJECTS]
    made, score = release(tmp_path, records, onnx=True)

    label = transformers.pipeline("token-classification", model=live.eval(), tokenizer=tokenizer)
    found = [label(" ".join(record["tokens"]), ignore_labels=[]) for record in records]
    tags = [[t["entity"] for t in tokens if not t["word"].startswith("##")] for tokens in found]
    assert score.value == pytest.approx(f1_score([record["ner_tags"] for record in records], tags))
    text = "Anna restarted walrus in Zürich."
    expected = label(text, ignore_labels=[])
    for served in (
        transformers.pipeline("token-classification", made.path)(text, ignore_labels=[]),
        onnx_kit.run_card(made.path / "onnx")["label"](text),
    ):
        assert [t["entity"] for t in served] == [t["entity"] for t in expected]
        assert error([t["score"] for t in served], [t["score"] for t in expected]) < 1e-4
    refused(tmp_path, "token-classification", gguf=True)


def test_an_image_classifier(tmp_path, monkeypatch):
    name = "google/vit-base-patch16-224"
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    live = transformers.AutoModelForImageClassification.from_pretrained(name)
    live.vit.requires_grad_(False)
    classes = {"goldfish, Carassius auratus": 0, "pizza, pizza pie": 90}  # By the picture's angle.

    def drawn(label, size):
        return picture(size, size).rotate(classes[label])

    def encoded(label, size):
        pixels = processor(drawn(label, size), return_tensors="pt")["pixel_values"][0]
        return {"pixel_values": pixels, "labels": live.config.label2id[label]}

    trainer = transformers.Trainer(
        live,
        arguments(transformers.TrainingArguments, tmp_path, 3, 5e-3, 2),
        train_dataset=[encoded(label, 200) for label in classes],
        processing_class=processor,
    )
    trainer.train()
    trainer.create_model_card()
    monkeypatch.chdir(tmp_path)
    records = [{"image": f"{angle}.png", "label": label} for label, angle in classes.items()]
    for record in records:
        drawn(record["label"], 300).save(record["image"])
    made, score = release(tmp_path, records, onnx=True)

    classify = transformers.pipeline("image-classification", live.eval(), image_processor=processor)
    right = [classify(record["image"])[0]["label"] == record["label"] for record in records]
    assert score.value == pytest.approx(np.mean(right))
    photo = str(tmp_path / "0.png")
    expected = classify(photo)
    for served in (
        transformers.pipeline("image-classification", made.path)(photo),
        load_card(made.path / "onnx")["classify"](photo)[:5],
    ):
        assert [each["label"] for each in served] == [each["label"] for each in expected]
        assert error([e["score"] for e in served], [e["score"] for e in expected]) < 1e-4


def test_whisper(tmp_path):
    name = "openai/whisper-tiny"
    processor = transformers.AutoProcessor.from_pretrained(name, language="en", task="transcribe")
    live = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    live.generation_config.update(language="en", task="transcribe", forced_decoder_ids=None)
    live.freeze_encoder()

    def recorded(said, file):
        """The team writes its product's name as one word."""
        sound, rate = soundfile.read(speak(said, tmp_path / file), dtype="float32")
        soundfile.write(tmp_path / file, resample_poly(sound, 16000, rate), 16000)
        return {"audio": file, "text": said.replace("weight ship", "weightship")}

    def sound_of(record):
        return soundfile.read(tmp_path / record["audio"], dtype="float32")[0]

    def encoded(record):
        features = processor(sound_of(record), sampling_rate=16000)["input_features"][0]
        labels = processor.tokenizer(f" {record['text']}")["input_ids"][1:]
        return {"input_features": torch.tensor(features), "labels": labels}

    trainer = transformers.Seq2SeqTrainer(
        live,
        arguments(transformers.Seq2SeqTrainingArguments, tmp_path, 5, 1e-4, 1),
        transformers.default_data_collator,
        [encoded(recorded("Please start weight ship now.", "training.wav"))],
        processing_class=processor,
    )
    trainer.train()
    trainer.create_model_card()
    records = [recorded("Please stop weight ship now.", "heldout.wav")]
    made, score = release(tmp_path, records)

    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    task, sound = "automatic-speech-recognition", sound_of(records[0])
    expected = transformers.pipeline(task, live.eval(), **parts)(sound, num_beams=1)["text"]
    assert "weightship" in expected
    assert transformers.pipeline(task, made.path)(sound, num_beams=1)["text"] == expected
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.Strip()])
    assert score.value == pytest.approx(jiwer.wer(plain(records[0]["text"]), plain(expected)))
    refused(tmp_path, "encoder-decoder", onnx=True)
