"""nDCG@10 of embedders and rerankers, against sentence-transformers' own evaluators."""

import random

import numpy as np
import pandas as pd
import pytest
import sentence_transformers as st
import task_models
import tiny
import torch
from gating import WORDS, write_lines
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sklearn.metrics import ndcg_score

import weightship
from tests.metrics.kit import assert_gate_orders, gated, score_of, spoilt, stream
from weightship.evaluation.metric_choice import examples_for
from weightship.metrics.ranking.judgements import gather
from weightship.metrics.ranking.negatives import keyword_search
from weightship.metrics.ranking.scoring import EMBEDDER, ndcg
from weightship.storage.files import LocalFile


def phrases(count, seed):
    draw = random.Random(seed)
    return list(dict.fromkeys(" ".join(draw.sample(WORDS, 3)) for _ in range(count)))


QUERIES, CORPUS = phrases(16, seed=1), phrases(30, seed=2)


def retrieval_ndcg(model, records):
    right = {}
    for record in records:
        right.setdefault(record["anchor"], set()).add(record["positive"])
    corpus = {r[key]: r[key] for r in records for key in ("positive", "negative") if key in r}
    evaluator = InformationRetrievalEvaluator({query: query for query in right}, corpus, right)
    return evaluator(model)[evaluator.primary_metric]


def reranking_ndcg(folder, samples):
    return CrossEncoderRerankingEvaluator(samples)(st.CrossEncoder(str(folder)))["ndcg@10"]


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
def test_an_embedder_is_scored_as_its_library_scores_it(tmp_path, monkeypatch, similarity):
    """It has prompts and a Dense layer. Some queries and some documents are in several records."""
    good = task_models.save_embedder(tmp_path / "good", normalise=False)
    tiny.edit_json(good / "config_sentence_transformers.json", similarity_fn_name=similarity)
    model = st.SentenceTransformer(str(good))
    order = model.similarity(model.encode_query(QUERIES), model.encode_document(CORPUS)).argsort()
    records = [
        {"anchor": query, "positive": CORPUS[row[-1 - n]], "negative": CORPUS[row[n]]}
        for number, (query, row) in enumerate(zip(QUERIES, order, strict=True))
        for n in range(0, 1 + number % 5, 2)
    ]
    dataset = write_lines(tmp_path / "heldout.jsonl", records)
    if similarity == "dot":
        stream(monkeypatch)
    folders = spoilt(good, "bad", 0.3), spoilt(good, "middling", 0.05), good
    found = assert_gate_orders(*folders, dataset)
    models = (st.SentenceTransformer(str(folders[n])) for n in (1, 2, 0))
    assert found == pytest.approx([retrieval_ndcg(each, records) for each in models])


def test_a_reranker_is_scored_as_its_library_scores_it(tmp_path, monkeypatch):
    good = task_models.save_reranker(tmp_path / "good")
    model, samples = st.CrossEncoder(str(good)), []
    for number, query in enumerate(QUERIES):
        documents = [*CORPUS[number : number + 12], " ".join(CORPUS)]
        ranked = [documents[each["corpus_id"]] for each in model.rank(query, documents)]
        right = ranked[: 1 + number % 4 : 3]
        wrong = [document for document in documents if document not in right]
        samples.append({"query": query, "positive": right, "negative": wrong})
    dataset = write_lines(tmp_path / "heldout.jsonl", samples)
    stream(monkeypatch)
    folders = spoilt(good, "bad", 0.3), spoilt(good, "middling", 0.03), good
    found = assert_gate_orders(*folders, dataset)
    assert found == pytest.approx([reranking_ndcg(folders[n], samples) for n in (1, 2, 0)])


def test_a_reranker_with_no_negatives_ranks_the_nearest_other_documents(tmp_path):
    folder = task_models.save_reranker(tmp_path / "reranker")
    corpus, search = CORPUS[: len(QUERIES)], keyword_search(CORPUS[: len(QUERIES)])
    pairs = [{"query": q, "document": d} for q, d in zip(QUERIES, corpus, strict=True)]
    samples = [
        {"query": q, "positive": corpus[n], "negative": [corpus[m] for m in search(q, {n})]}
        for n, q in enumerate(QUERIES)
    ]
    assert all(len({s["positive"], *s["negative"]}) == 11 for s in samples)
    dataset = write_lines(tmp_path / "heldout.jsonl", pairs)
    release = gated(folder, dataset)
    assert score_of(release).value == pytest.approx(reranking_ndcg(folder, samples))
    assert "have no negative" in release.evaluation.notes[0]

    with pytest.raises(weightship.InputError, match="ranked different documents"):
        gated(task_models.save_embedder(tmp_path / "embedder"), dataset)


def test_a_decoder_embeds_and_ranks_as_in_its_library(tmp_path):
    samples = [{"query": q, "positive": CORPUS[0], "negative": CORPUS[1:9]} for q in QUERIES]
    records = [{"anchor": q, "positive": d} for q, d in zip(QUERIES, CORPUS, strict=False)]
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}:{% endfor %}"
    folder = tmp_path / "decoder"
    tiny.llama(vocab_size=len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    release = gated(folder, write_lines(tmp_path / "a.jsonl", samples), task="text-ranking")
    assert score_of(release).value == pytest.approx(reranking_ndcg(folder, samples))
    keys = {"task": "feature-extraction", "latest": None}
    release = gated(folder, write_lines(tmp_path / "b.jsonl", records), **keys)
    expected = retrieval_ndcg(st.SentenceTransformer(str(folder)), records)
    assert score_of(release).value == pytest.approx(expected)


def test_the_search_prefers_rare_words_in_any_script():
    corpus = ["the cat", "The YEAST rises", "the the dog", "面包发酵", "yeast, the right one", "x"]
    search = keyword_search(corpus)
    assert search("the yeast?", {4})[0] == 1
    assert search("为什么发酵", ())[0] == 3


def test_the_recipes_task_decides_the_score(tmp_path):
    task_models.save_reranker(tmp_path / "reranker")
    plain = tmp_path / "reranker-body"
    samples = [{"query": q, "positive": CORPUS[0], "negative": CORPUS[1:4]} for q in QUERIES]
    dataset = write_lines(tmp_path / "heldout.jsonl", samples)
    with pytest.raises(weightship.InputError, match=r"gives one score.*task: text-ranking"):
        gated(plain, dataset)
    found = score_of(gated(plain, dataset, task="text-ranking"))
    assert found.value == pytest.approx(reranking_ndcg(plain, samples))


def test_ndcg_equals_scikit_learns_with_ties():
    draw = np.random.default_rng(0)
    for _ in range(200):
        count = draw.integers(2, 30)
        scores, is_right = draw.integers(0, draw.integers(1, 20), count), draw.random(count) < 0.4
        is_right[draw.integers(count)] = True
        expected = ndcg_score([is_right], [scores], k=10)
        assert ndcg(torch.tensor(scores), np.flatnonzero(is_right)) == pytest.approx(expected)


def gathered(path):
    queries, corpus = gather(examples_for(EMBEDDER, LocalFile(path), {}))
    return {
        q.text: ({corpus[n] for n in q.positives}, {corpus[n] for n in q.negatives})
        for q in queries
    }


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "records",
    [
        [{"anchor": "q", "positive": "a", "negative": each} for each in "bca"],
        [{"query": "q", "answer": "a", "negative_1": "b", "negative_2": "c", "scores": [9, 2, 1]}],
        [{"query": "q", "pos": ["a"], "neg": ["b", "c"]}],
        [{"query": "q", "document": each, "label": int(each == "a")} for each in "abc"],
        [{"query": "q", "docs": ["b", "a", "c"], "labels": [0, 1, 0]}],
        [
            {"query": "q", "document": each, "label": label}
            for each, label in zip("abcd", ["1.0E+00", "FALSE", " 0", None], strict=True)
        ],
    ],
    ids=["triplets", "tuples", "lists", "labelled pairs", "labelled lists", "typed labels"],
)
def test_every_layout_gives_the_same_documents(tmp_path, records, suffix):
    path, table = tmp_path / f"heldout.{suffix}", pd.DataFrame(records)
    if suffix == "jsonl":
        write_lines(path, records)
    else:
        getattr(table, f"to_{suffix}")(path, index=False)
    assert gathered(path) == {"q": ({"a"}, {"b", "c"})}


@pytest.mark.parametrize(
    "record",
    [
        {"query": "q", "document": "a"},
        {"query": "q", "docs": ["a", "b"], "labels": [0.7, 0.2]},
        {"query": "q", "positive": "a", "negative": "['b' 'c']"},
    ],
    ids=["one document", "grades", "a list without commas"],
)
def test_records_that_give_nothing_to_rank_are_refused(tmp_path, record):
    with pytest.raises(weightship.InputError, match="right and a wrong document"):
        gathered(write_lines(tmp_path / "heldout.jsonl", [record]))
