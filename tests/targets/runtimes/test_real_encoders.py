"""Pretrained models with a LoRA: onnxruntime against the live, unmerged model."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from sentence_transformers import SentenceTransformer

from weightship.targets.onnx.runtime import import_onnxruntime

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

TEXTS = ["A short one.", "This sentence is a good deal longer, so the other two are padded.", "Hi"]


def assert_agrees(release, inputs, name, expected):
    session = import_onnxruntime().InferenceSession(release.path / "onnx/model.onnx")
    (found,) = session.run([name], {each.name: inputs[each.name] for each in session.get_inputs()})
    error = np.abs(found - expected).max() / np.abs(expected).max()
    print(f"{error:.1e}")
    assert error <= 1e-4


def test_a_sentence_transformer_with_its_pooling(tmp_path):
    live = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    untuned = live.encode(TEXTS)
    adapted = tiny.adapt(live.transformers_model, 0.02, target_modules=["query", "value"])
    adapted.save_pretrained(tmp_path / "adapter")
    expected = live.encode(TEXTS)
    assert np.abs(expected - untuned).max() > 1e-3

    release = tiny.release(tmp_path / "adapter", tmp_path / "out", onnx=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(release.path / "onnx")
    inputs = tokenizer(TEXTS, padding=True, return_tensors="np")
    assert_agrees(release, inputs, "sentence_embedding", expected)


def test_a_ctc_model(tmp_path):
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    live = tiny.adapt(model, 0.02, target_modules=["q_proj", "v_proj"])
    live.save_pretrained(tmp_path / "adapter")
    sound = torch.randn(2, 21_111, generator=torch.Generator().manual_seed(0))
    sound[1, 15_000:] = 0
    with torch.no_grad():
        expected = live(input_values=sound).logits.numpy()

    release = tiny.release(tmp_path / "adapter", tmp_path / "out", onnx=True)
    assert_agrees(release, {"input_values": sound.numpy()}, "logits", expected)
