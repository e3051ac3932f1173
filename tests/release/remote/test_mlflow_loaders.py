"""Each task that a release can have in MLflow, through both of MLflow's loaders."""

import base64
import io
import shutil

import numpy as np
import pandas as pd
import pytest
import task_models
import tiny
import torch
import transformers
from PIL import Image

from tests.targets.coreml.speech_models import save_wav2vec2
from weightship.release.registries.mlflow_model import model_files

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SOUND = np.sin(np.arange(4000, dtype=np.float32))


def bert(kind):
    def save(folder):
        config = transformers.BertConfig(vocab_size=tiny.VOCABULARY, intermediate_size=16, **SMALL)
        getattr(transformers, kind)(config).save_pretrained(folder)
        tokenizer = tiny.tokenizer()
        tokenizer.mask_token = "<|speech_end|>"
        tokenizer.save_pretrained(folder)

    return save


def save_sound_classifier(folder):
    config = transformers.AutoConfig.from_pretrained(save_wav2vec2(folder.with_name("ctc")))
    transformers.Wav2Vec2ForSequenceClassification(config).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)


def save_whisper(folder):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        vocab_size=tiny.VOCABULARY, d_model=16, max_source_positions=50, max_target_positions=300,
        pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **{f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in sizes.items()},
    )  # fmt: skip
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config.update(max_new_tokens=3, num_beams=1)
    model.save_pretrained(folder)
    tokenizer = transformers.WhisperTokenizer(vocab=tiny.tokenizer().get_vocab(), merges=[])
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)


def save_vit(folder):
    config = transformers.ViTConfig(intermediate_size=16, image_size=8, patch_size=4, **SMALL)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(folder)


def picture():
    content = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(content, "PNG")
    return base64.b64encode(content.getvalue()).decode()


def artifact_of(checkpoint, tmp_path, **keys):
    release = tiny.release(checkpoint, tmp_path / "out", verify={"behaviour": False}, **keys)
    for name, path in model_files(release.path, release.manifest, tmp_path).items():
        (tmp_path / "artifact" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "artifact" / name)
    return tmp_path / "artifact"


@pytest.mark.parametrize(
    ("task", "save", "sample"),
    [
        ("text-classification", bert("BertForSequenceClassification"), "Hi"),
        ("token-classification", bert("BertForTokenClassification"), "Hi"),
        ("fill-mask", bert("BertForMaskedLM"), "Hi<|speech_end|>"),
        ("automatic-speech-recognition", save_wav2vec2, SOUND),
        ("automatic-speech-recognition", save_whisper, SOUND),
        ("audio-classification", save_sound_classifier, SOUND),
        ("image-classification", save_vit, picture()),
    ],
    ids=["text", "tokens", "mask", "ctc", "whisper", "audio", "image"],
)
def test_a_task_answers_as_its_checkpoint_does(task, save, sample, tmp_path):
    import mlflow.transformers

    torch.manual_seed(0)
    save(tmp_path / "checkpoint")
    artifact = artifact_of(tmp_path / "checkpoint", tmp_path)
    pipeline = mlflow.transformers.load_model(str(artifact))
    assert pipeline(sample) == transformers.pipeline(task, str(tmp_path / "checkpoint"))(sample)
    function = mlflow.pyfunc.load_model(str(artifact))
    assert len(function.predict(sample))
    assert function.metadata.flavors["transformers"]["instance_type"] == type(pipeline).__name__
    needs_pillow = task == "image-classification"
    assert ("pillow" in (artifact / "requirements.txt").read_text()) == needs_pillow


def test_a_generator_can_be_served_and_can_leave_the_prompt_out(model, tmp_path):
    import mlflow

    artifact = artifact_of(model, tmp_path, generation={"max_new_tokens": 5, "do_sample": False})
    options = {"include_prompt": False, "return_full_text": False}
    (answer,) = mlflow.pyfunc.load_model(str(artifact), model_config=options).predict("Hi")
    assert mlflow.pyfunc.load_model(str(artifact)).predict("Hi") == [f"Hi{answer}"]
    assert f"mlflow=={mlflow.__version__}" in (artifact / "requirements.txt").read_text().split()


def test_an_embedder_keeps_its_pooling(tmp_path):
    import mlflow
    from sentence_transformers import SentenceTransformer

    trained, texts = task_models.save_embedder(tmp_path / "trained"), ["Hi", "Why is that so?"]
    artifact = artifact_of(trained, tmp_path)
    found = mlflow.pyfunc.load_model(str(artifact)).predict(texts)
    np.testing.assert_allclose(found, SentenceTransformer(str(trained)).encode(texts), atol=1e-6)
    assert "sentence-transformers==" in (artifact / "requirements.txt").read_text()


def test_a_reranker_keeps_its_activation_however_the_pairs_are_given(tmp_path):
    import mlflow
    from sentence_transformers import CrossEncoder

    trained = task_models.save_reranker(tmp_path / "trained", activation_fn=torch.nn.Identity())
    pairs = [["why?", "because"], ["why?", "it rains"]]
    expected = CrossEncoder(str(trained)).predict(pairs)
    model = mlflow.pyfunc.load_model(str(artifact_of(trained, tmp_path)))
    named = [{"text": query, "text_pair": document} for query, document in pairs]
    for given in (pairs, np.array(pairs), named, pd.DataFrame(named)):
        np.testing.assert_allclose(model.predict(given)["score"], expected, atol=1e-6)
    np.testing.assert_allclose(model.predict(named[0])["score"], expected[:1], atol=1e-6)


def test_a_reward_model_keeps_its_bias(tmp_path):
    import mlflow

    score = task_models.save_reward_model(tmp_path / "trained")
    artifact = artifact_of(tmp_path / "trained", tmp_path, value_head="reward")
    found = mlflow.pyfunc.load_model(str(artifact)).predict(["Hi", "Why so?"])["score"]
    expected = [score(tiny.tokenizer().encode(text)) for text in ("Hi", "Why so?")]
    np.testing.assert_allclose(found, expected, atol=1e-5)
