"""The `mlflow.pyfunc` loader of a reranker or a reward model, for which MLflow has none.

A push copies this file into the MLflow model, so it imports nothing of weightship.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Scorer:
    """A model that gives one score for each row of texts."""

    score: Callable[[list[list[Any]]], Sequence[float]]

    def predict(self, rows: Any, params: object = None) -> pd.DataFrame:
        """Returns a table with the `score` of each row. The input's columns count by position.

        A reranker's row is a query and a document, and a reward model's is one text.
        """
        is_one_row = isinstance(rows, str) or (
            isinstance(rows, dict) and all(isinstance(each, str) for each in rows.values())
        )
        table = pd.DataFrame([rows] if is_one_row else rows)
        return pd.DataFrame({"score": self.score(table.to_numpy().tolist())})


def _load_pyfunc(path: str) -> Scorer:
    """Loads the release in the folder `path`. MLflow calls this function by its name."""
    record = json.loads(Path(path, "release.json").read_bytes())["model"]
    trust = any(Path(path).glob("*.py"))
    if record.get("task") == "text-ranking":
        from sentence_transformers import CrossEncoder

        return Scorer(CrossEncoder(path, trust_remote_code=trust).predict)

    from transformers import pipeline

    classify = pipeline("text-classification", path, trust_remote_code=trust)
    bias = classify.model.config.score_offset

    def rewards(rows: list[list[Any]]) -> list[float]:
        """Returns the trained score of each row's text: the model's output, and its head's bias."""
        found = classify([text for (text,) in rows], function_to_apply="none", truncation=True)
        return [each["score"] + bias for each in found]

    return Scorer(rewards)
