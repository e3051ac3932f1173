"""A first release is compared with the base that its checkpoint's card names."""

import shutil

import datasets
import pytest
import sentence_transformers as st
import task_models
import tiny
import transformers
from gating import BEST, OVERFITTED, WORDS, chats, write_lines

from tests.metrics.kit import gated, score_of, spoilt


def name_base(folder, name):
    (folder / "README.md").write_text(f"---\nlicense: mit\nbase_model: {name}\n---\n# Tuned\n")
    return folder


@pytest.fixture
def overfitted(training, tmp_path):
    return shutil.copytree(training.checkpoint(OVERFITTED), tmp_path / "run/checkpoint-60")


def first_release(checkpoint, training, **keys):
    return gated(checkpoint, training.folder / "heldout.jsonl", {"prompts": []}, **keys)


def test_the_card_that_trl_writes_above_its_checkpoints(hub, training, tmp_path):
    import trl

    hub.add("acme/chat", training.checkpoint(BEST))
    arguments = trl.SFTConfig(
        str(tmp_path / "run"), use_cpu=True, bf16=False, max_steps=1, learning_rate=0.1,
        disable_tqdm=True, save_only_model=True, report_to=[],
    )  # fmt: skip
    data = datasets.Dataset.from_list([{"messages": chat} for chat in chats(2, seed=3)])
    trl.SFTTrainer("acme/chat", arguments, train_dataset=data).train()
    release = first_release(tmp_path / "run/checkpoint-1", training)
    assert (release.state, release.evaluation.baseline_name) == ("held", "acme/chat")
    baseline = release.evaluation.comparisons[0].baseline
    assert baseline == pytest.approx(training.eval_losses[BEST], rel=1e-5)


def test_the_card_of_sentence_transformers_pins_a_plain_encoder(hub, tmp_path):
    encoder = task_models.save_bert(tmp_path / "encoder", transformers.BertForMaskedLM)
    hub.add("acme/encoder", encoder)
    embedder = st.SentenceTransformer("acme/encoder")
    embedder.model_card_data.generate_widget_examples = False
    embedder.save(str(tmp_path / "start"))
    hub.add("acme/encoder", spoilt(encoder, "later", 1))
    pairs = [{"anchor": word, "positive": f"{word} s"} for word in WORDS]
    dataset = write_lines(tmp_path / "heldout.jsonl", pairs)
    assert gated(spoilt(tmp_path / "start", "worse", 1), dataset).state == "held"
    untrained = gated(tmp_path / "start", dataset)
    assert untrained.promoted and untrained.evaluation.baseline_name == "acme/encoder"
    assert score_of(untrained).is_level


def test_the_base_changes_no_release(hub, overfitted, training, tmp_path):
    hub.add("acme/base", training.folder / "base")
    alone = first_release(overfitted, training, output=f"{tmp_path}/alone/out", latest=None)
    name_base(overfitted.parent, "[acme/base]")
    release = first_release(overfitted, training)
    assert release.evaluation.sentences()[0].startswith("Better than the base `acme/base`")
    assert release.promoted and release.manifest.base is None
    assert (release.manifest.id, release.manifest.files) == (
        alone.manifest.id,
        alone.manifest.files,
    )


def test_a_held_release_stays_held_when_its_base_is_gone(overfitted, training, tmp_path):
    base = shutil.copytree(training.checkpoint(BEST), tmp_path / "base")
    name_base(overfitted, base)
    assert first_release(overfitted, training).state == "held"
    shutil.rmtree(base)
    assert first_release(overfitted, training).state == "held"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("acme/absent", "cannot be opened"),
        ("memory://bucket/base", "cannot be opened"),
        ("[acme/chat, acme/other]", "no one base is known"),
        ("acme/chat", "`acme/chat` cannot be scored"),
    ],
)
def test_a_base_out_of_reach_gives_a_note(hub, overfitted, training, name, words):
    hub.add("acme/chat", training.checkpoint(BEST))
    hub.fail("safetensors", status=403)
    release = first_release(name_base(overfitted, name), training)
    assert release.promoted and words in release.evaluation.notes[-1]


@pytest.mark.parametrize(
    ("kind", "words"),
    [("BertForMaskedLM", "another kind"), ("BertForSequenceClassification", "other classes")],
)
def test_a_base_with_another_head_is_not_even_downloaded(hub, tmp_path, kind, words):
    names = dict(enumerate(["ham", "spam", "junk"]))
    base = task_models.save_bert(tmp_path / "base", getattr(transformers, kind), id2label=names)
    hub.add("acme/base", base)
    tuned = name_base(task_models.save_text_classifier(tmp_path / "tuned"), "acme/base")
    records = [{"text": word, "label": number % 3} for number, word in enumerate(WORDS)]
    release = gated(tuned, write_lines(tmp_path / "heldout.jsonl", records))
    assert release.promoted and words in release.evaluation.notes[-1]
    assert not any("safetensors" in name for name in hub.downloaded)


def test_a_plain_encoder_is_no_baseline_for_a_reranker(hub, tmp_path):
    hub.add("acme/base", task_models.save_bert(tmp_path / "base", transformers.BertForMaskedLM))
    tuned = name_base(task_models.save_reranker(tmp_path / "tuned"), "acme/base")
    pairs = [{"query": word, "document": f"{word} s"} for word in WORDS]
    release = gated(tuned, write_lines(tmp_path / "heldout.jsonl", pairs))
    assert release.promoted and "`acme/base` cannot be scored" in release.evaluation.notes[-1]
    assert not any("safetensors" in name for name in hub.downloaded)


def test_the_bases_code_never_runs(hub, overfitted, training, tmp_path):
    base = shutil.copytree(training.checkpoint(BEST), tmp_path / "base")
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tiny.edit_json(base / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    hub.add("acme/base", base)
    release = first_release(name_base(overfitted, "acme/base"), training, trust_remote_code=True)
    assert release.promoted and "cannot be scored" in release.evaluation.notes[-1]
    assert not (tmp_path / "ran").exists()
