"""The built-in scores, against the Trainer, stock transformers, jiwer and SciPy."""

import gzip
import json
import math
import random
import shutil

import jiwer
import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.stats
import soundfile
import tiny
import torch
import transformers
from gating import BEST, EARLY, OVERFITTED, WORDS, chats, labelled, write_lines

import weightship
from tests.targets.coreml.speech_models import save_wav2vec2
from weightship.evaluation import dataset_scoring
from weightship.metrics.loss import logits
from weightship.metrics.loss.passages import Passage
from weightship.metrics.paired_comparison import compare_scores
from weightship.metrics.wer import edit_distance, normalised_words
from weightship.release.evaluation import Evaluation
from weightship.release.scores import Score

PLAIN_WORDS = jiwer.Compose(
    [
        jiwer.ToLowerCase(),
        jiwer.RemovePunctuation(),
        jiwer.RemoveMultipleSpaces(),
        jiwer.Strip(),
        jiwer.ReduceToListOfListOfWords(),
    ]
)


def scores(project, checkpoint, dataset="heldout.jsonl", evaluate=None, **keys):
    gate = {"dataset": str(dataset), "prompts": [], **(evaluate or {})}
    release = project.run(BEST, checkpoint=str(checkpoint), evaluate=gate, **keys)
    return {each.metric: each for each in release.evaluation.comparisons}


def mean_loss(model, examples):
    """By transformers' own loss, a sequence at a time."""
    total = count = 0
    for example in examples:
        given = {key: torch.tensor([value]) for key, value in example.items()}
        shift = 0 if model.config.is_encoder_decoder else 1
        tokens = sum(label != -100 for label in example["labels"][shift:])
        with torch.no_grad():
            total, count = total + float(model(**given).loss) * tokens, count + tokens
    return total / count


@pytest.mark.parametrize("is_streamed", [False, True])
def test_loss_equals_the_trainers_eval_loss(project, training, monkeypatch, is_streamed):
    if is_streamed:
        monkeypatch.setattr(dataset_scoring, "STREAMED_FROM_BYTES", 0)
        monkeypatch.setattr(dataset_scoring, "_fits_in_memory", lambda nbytes: False)
        monkeypatch.setattr(logits, "MAX_LOGITS", 100 * tiny.VOCABULARY)
    for step in (BEST, OVERFITTED):
        found = scores(project, training.checkpoint(step))["loss"]
        assert found.value == pytest.approx(training.eval_losses[step], rel=1e-5)
    assert found.baseline == pytest.approx(training.eval_losses[BEST], rel=1e-5)


def test_every_layout_and_file_format_gives_the_same_loss(project, training):
    pairs = [(user["content"], answer["content"]) for user, answer in chats(40, seed=1)]
    sharegpt = [
        {"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]}
        for a, b in pairs
    ]
    (project.folder / "a.json.gz").write_bytes(gzip.compress(json.dumps(sharegpt).encode()))
    alpaca = pd.DataFrame([{"instruction": a, "output": b} for a, b in pairs])
    alpaca.to_parquet(project.folder / "b.parquet")
    write_lines(
        project.folder / "c.jsonl",
        [{"question": a, "chosen": b, "rejected": "no"} for a, b in pairs],
    )
    kto = [{"instruction": a, "output": b, "label": True} for a, b in pairs]
    kto += [{"instruction": a, "output": "no", "label": False} for a, _ in pairs]
    (project.folder / "d.json").write_text(json.dumps(kto, indent=1), encoding="utf-16")
    for name in ("a.json.gz", "b.parquet", "c.jsonl", "d.json"):
        found = scores(project, training.checkpoint(BEST), name)["loss"]
        assert found.value == pytest.approx(training.eval_losses[BEST], rel=1e-5), name


def test_plain_text_completions_and_several_turns(project, training):
    model, tokenizer = tiny.load(training.checkpoint(BEST)), tiny.tokenizer()
    first, second = chats(2, seed=5)
    text, prompt = (tokenizer(each)["input_ids"] for each in ("red cat, blue dog", "red cat,"))
    one, both = labelled(tokenizer, first), labelled(tokenizer, first + second)
    both["labels"][: len(one["labels"])] = one["labels"]
    ended = [*text, tokenizer.eos_token_id]
    cases = [
        ({"text": "red cat, blue dog"}, {"input_ids": text, "labels": text}),
        (
            {"prompt": "red cat,", "completion": " blue dog"},
            {"input_ids": ended, "labels": [-100] * len(prompt) + ended[len(prompt) :]},
        ),
        ({"messages": first + second}, both),
    ]
    for record, example in cases:
        write_lines(project.folder / "heldout.jsonl", [record])
        found = scores(project, training.checkpoint(BEST))["loss"]
        assert found.value == pytest.approx(mean_loss(model, [example]), rel=1e-5)


def test_a_head_whose_logits_are_capped(project, monkeypatch):
    monkeypatch.setattr(logits, "MAX_LOGITS", 100 * tiny.VOCABULARY)
    config = transformers.Gemma2Config(
        vocab_size=tiny.VOCABULARY, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=1, head_dim=8, final_logit_softcapping=0.5,
        initializer_range=0.5,
    )  # fmt: skip
    folder = tiny.save_base(project.folder / "gemma", transformers.Gemma2ForCausalLM(config))
    tokenizer = tiny.tokenizer()
    expected = mean_loss(tiny.load(folder), [labelled(tokenizer, c) for c in chats(40, seed=1)])
    assert scores(project, folder)["loss"].value == pytest.approx(expected, rel=1e-5)


def test_an_encoder_and_decoder(project):
    config = transformers.T5Config(
        vocab_size=tiny.VOCABULARY, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2,
        decoder_start_token_id=0,
    )  # fmt: skip
    folder = tiny.save_base(project.folder / "t5", transformers.T5ForConditionalGeneration(config))
    encode = tiny.tokenizer().encode
    examples = [
        {"input_ids": encode(user["content"]), "labels": encode(answer["content"])}
        for user, answer in chats(40, seed=1)
    ]
    expected = mean_loss(tiny.load(folder), examples)
    assert scores(project, folder)["loss"].value == pytest.approx(expected, rel=1e-5)


def test_an_unmerged_adapter_is_scored_on_its_base(project, training):
    keys, tokenizer = {"lora": {"merge": False}}, tiny.tokenizer()
    examples = [labelled(tokenizer, chat) for chat in chats(40, seed=1)]
    first = tiny.save_adapter(project.folder / "first", training.checkpoint(BEST), size=0.02)
    second = tiny.save_adapter(project.folder / "second", training.checkpoint(BEST), size=0.2)
    scores(project, "first", evaluate={"max_regression": 9}, **keys)
    for record in project.folder.glob("releases/.scores/*/*"):
        record.unlink()
    found = scores(project, "second", **keys)["loss"]
    expected = mean_loss(second, examples), mean_loss(first, examples)
    assert (found.value, found.baseline) == pytest.approx(expected, rel=1e-5)


def test_another_vocabulary_is_judged_by_bits_per_byte(project):
    """Models that know nothing. With whole words, loss per token rises and the text is likelier."""

    def uniform(name, tokenizer):
        model = tiny.llama(vocab_size=len(tokenizer))
        model.lm_head.weight.data.zero_()
        model.save_pretrained(project.folder / name)
        tokenizer.save_pretrained(project.folder / name)
        return name

    by_words = tiny.tokenizer()
    by_words.add_tokens(WORDS)
    scores(project, uniform("bytes", tiny.tokenizer()))
    found = scores(project, uniform("words", by_words))
    per_token, per_byte = found["loss"], found["bits per byte"]
    assert (per_token.value, per_token.baseline) == pytest.approx((math.log(272), math.log(260)))
    held_out = chats(40, seed=1)
    tokens = sum(n != -100 for chat in held_out for n in labelled(by_words, chat)["labels"])
    size = sum(len(answer["content"]) for _, answer in held_out)
    assert per_byte.value == pytest.approx(tokens * math.log2(272) / size)
    assert per_byte.decides and not per_token.decides
    assert len(transformers.AutoTokenizer.from_pretrained(project.latest)) == 272


def test_a_tokenizer_gains_nothing_by_losing_text(project, training):
    lossy = shutil.copytree(training.checkpoint(OVERFITTED), project.folder / "lossy")
    drop = {"type": "Replace", "pattern": {"Regex": "[a-z ]"}, "content": ""}
    tiny.edit_json(lossy / "tokenizer.json", normalizer=drop)
    project.run(BEST)
    assert project.run(BEST, checkpoint=str(lossy)).evaluation.is_worse


def test_a_template_that_refuses_records_which_the_live_one_takes_is_worse(project, training):
    refusal = "{% if 'cat' in messages[0].content %}{{ raise_exception('no') }}{% endif %}"
    (project.folder / "picky.jinja").write_text(refusal + tiny.CHAT)
    project.run(EARLY)
    picky = project.run(BEST, vocab={"chat_template": "picky.jinja"})
    assert picky.state == "held" and "cannot take" in picky.evaluation.sentences()[0]


def test_windows_score_each_token_once_and_with_context():
    draw = random.Random(0)
    for _ in range(300):
        count, length = draw.randint(0, 40), draw.randint(2, 16)
        passage = Passage(list(range(count)), [draw.random() < 0.6 for _ in range(count)])
        found = []
        for window in passage.windows(length):
            assert len(window.ids) == len(window.is_scored) <= length
            places = [place for place, is_scored in enumerate(window.is_scored) if is_scored]
            assert places[0] >= min(window.ids[places[0]], length // 2)
            found += [window.ids[place] for place in places]
        assert found == [n for n in range(1, count) if passage.is_scored[n]]


def test_accuracy_goes_by_each_models_own_label_names(project):
    def classifier(name, labels, order):
        torch.manual_seed(0)
        config = tiny.llama(id2label=dict(enumerate(labels))).config
        model = transformers.LlamaForSequenceClassification(config)
        model.score.weight.data = model.score.weight.data[order]
        return tiny.save_base(project.folder / name, model)

    draw, labels = random.Random(0), ["a", "b", "c"]
    records = [{"text": chat[1]["content"], "label": draw.choice(labels)} for chat in chats(40, 1)]
    write_lines(project.folder / "heldout.jsonl", records)
    first = classifier("first", labels, [0, 1, 2])
    pipe = transformers.pipeline("text-classification", str(first), device="cpu")
    expected = np.mean([pipe(r["text"])[0]["label"] == r["label"] for r in records])
    assert scores(project, first)["accuracy"].value == pytest.approx(expected)
    found = scores(project, classifier("renumbered", ["c", "a", "b"], [2, 0, 1]))["accuracy"]
    assert (found.value, found.baseline, found.margin) == pytest.approx((expected, expected, 0))

    with pytest.raises(weightship.InputError, match="none of the model's classes"):
        scores(project, classifier("unnamed", ["x", "y", "z"], [0, 1, 2]))


def test_word_error_rate_equals_jiwers(project):
    def speak_in_short_words(tensors):
        tensors["lm_head.bias"][4] += 2

    folder = save_wav2vec2(project.folder / "speech")
    tiny.edit_tensors(folder / "model.safetensors", speak_in_short_words)
    model, processor = tiny.load(folder), transformers.AutoProcessor.from_pretrained(folder)
    records, heard = [], []
    for number in range(5):
        sound = np.random.default_rng(number).uniform(-0.5, 0.5, 12000).astype(np.float32)
        soundfile.write(project.folder / f"{number}.wav", sound, 8000, subtype="FLOAT")
        given = processor(
            scipy.signal.resample_poly(sound, 2, 1), sampling_rate=16000, return_tensors="pt"
        )
        heard += processor.batch_decode(model(**given).logits.argmax(-1))
        said = ["Well,", *heard[-1].split()[number:], "Then."]
        records.append({"audio": f"{number}.wav", "text": " ".join(said).title()})
    expected = jiwer.wer([r["text"] for r in records], heard, PLAIN_WORDS, PLAIN_WORDS)
    assert 0 < expected < 1
    write_lines(project.folder / "heldout.jsonl", records)
    assert scores(project, folder)["word error rate"].value == pytest.approx(expected)

    rows = [r | {"audio": {"bytes": (project.folder / r["audio"]).read_bytes()}} for r in records]
    pd.DataFrame(rows).to_parquet(project.folder / "clips.parquet")
    assert scores(project, folder, "clips.parquet")["word error rate"].value == pytest.approx(
        expected
    )

    # The recordings are part of the data.
    (project.folder / "1.wav").write_bytes((project.folder / "0.wav").read_bytes())
    assert scores(project, folder)["word error rate"].value > expected


def test_word_errors_equal_jiwers_on_any_text():
    draw, pieces = random.Random(0), ["a", "B", "it's", "co-op", "Ünï", "a.", "—", "¿b?", "7"]
    for _ in range(300):
        said, heard = (" ".join(["x", *draw.choices(pieces, k=draw.randint(0, 8))]) for _ in "ab")
        expected = jiwer.wer(said, heard, PLAIN_WORDS, PLAIN_WORDS)
        words = normalised_words(said)
        assert edit_distance(words, normalised_words(heard)) / len(words) == pytest.approx(expected)


def paired(ours, theirs, counts):
    own, baseline = (
        Score(better="lower", totals=tuple(t), counts=tuple(counts)) for t in (ours, theirs)
    )
    return compare_scores({"x": own}, {"x": baseline})[0]


def test_the_margin_is_that_of_a_paired_t_test():
    ours, theirs = np.random.default_rng(0).normal(5, 1, (2, 12))
    interval = scipy.stats.ttest_rel(ours, theirs).confidence_interval()
    assert paired(ours, theirs, [1] * 12).margin == pytest.approx(
        (interval.high - interval.low) / 2
    )


def test_the_interval_covers_the_truth_for_records_of_unequal_length():
    draw, covered = np.random.default_rng(0), 0
    for _ in range(600):
        counts = draw.integers(1, 200, 40)
        theirs = counts * draw.normal(2, 0.5, 40)
        found = paired(theirs + counts * draw.normal(0.1, 0.2, 40), theirs, counts)
        covered += abs(found.value - found.baseline - 0.1) < found.margin
    assert 0.92 < covered / 600 < 0.98


@pytest.mark.parametrize(
    ("count", "shift", "is_unclear"), [(400, 0.3, False), (12, 0.1, True), (3, 50, True)]
)
def test_it_says_when_the_set_is_too_small_to_tell(count, shift, is_unclear):
    theirs = np.full(count, 5.0)
    found = paired(theirs + shift + np.resize([1, -1], count), theirs, [1] * count)
    evaluation = Evaluation(
        eval_set_digest="", max_regression=0, baseline_name="base", comparisons=(found,)
    )
    assert evaluation.is_worse
    assert ("too small to tell" in " ".join(evaluation.sentences())) == is_unclear


@pytest.mark.parametrize(
    ("has_gpu", "gigabytes", "device"),
    [(False, 0.1, "cpu"), (False, 2, None), (True, 2, "cuda"), (True, 8, None)],
)
def test_a_gpu_is_chosen_where_the_model_fits_on_it(monkeypatch, has_gpu, gigabytes, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (8e9, 8e9))
    monkeypatch.setattr(dataset_scoring, "_fits_in_memory", lambda nbytes: True)
    assert dataset_scoring.device_for(int(gigabytes * 1e9)) == device
