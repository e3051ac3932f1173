"""Pretrained models with a LoRA: the card's code in onnxruntime against the unmerged model."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.targets.onnx import kit

pytestmark = pytest.mark.slow

TEXTS = [
    "A short one.",
    "This sentence is a good deal longer, so the first is padded.",
    kit.LONG * 2,
]


def assert_agrees(found, expected):
    assert np.abs(found - expected).max() / np.abs(expected).max() <= 1e-4


def card_of(adapted, tmp_path, **names):
    adapted.save_pretrained(tmp_path / "adapter")
    return kit.run_card(kit.release(tmp_path / "adapter").path / "onnx", **names)


def test_a_sentence_transformer_with_its_pooling(tmp_path):
    live = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    untuned = live.encode(TEXTS)
    adapted = tiny.adapt(live.transformers_model, 0.02, target_modules=["query", "value"])
    expected = live.encode(TEXTS)
    assert np.abs(expected - untuned).max() > 1e-3
    assert_agrees(card_of(adapted, tmp_path)["embed"](TEXTS), expected)


def test_a_reranker_with_no_modules_and_no_sigmoid(tmp_path):
    live = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    adapted = tiny.adapt(live.transformers_model, 0.02, target_modules=["query", "value"])
    pairs = [("Which one is short?", text) for text in TEXTS]
    expected = live.predict(pairs)
    assert expected.min() < 0
    assert_agrees(card_of(adapted, tmp_path)["score"](pairs), expected)


def test_a_ctc_model(tmp_path):
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    live = tiny.adapt(model, 0.02, target_modules=["q_proj", "v_proj"])
    sound = torch.randn(2, 21_111, generator=torch.Generator().manual_seed(0))
    sound[1, 15_000:] = 0
    with torch.no_grad():
        expected = live(input_values=sound).logits.numpy()
    session = card_of(live, tmp_path, sound=sound[0].numpy())["session"]
    assert_agrees(session.run(["logits"], {"input_values": sound.numpy()})[0], expected)
