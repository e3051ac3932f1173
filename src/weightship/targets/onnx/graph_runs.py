"""Runs a traced folder in onnxruntime, with nothing but the files in it.

Call `run_folder` in a worker process, through `run_isolated`. For a text model it needs no torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from weightship.model_tasks import (
    feature_extraction,
    image_classification,
    speech_recognition,
    text_classification,
    text_ranking,
    token_classification,
)
from weightship.model_tasks.examples import is_overlong, picture, voice
from weightship.model_tasks.text_classification import Scores, by_label
from weightship.targets.onnx.preprocessors import (
    TOKENIZER,
    Batch,
    load_preprocessor,
    sample_batches,
    sample_texts,
)
from weightship.targets.onnx.runtime import GRAPH, import_onnxruntime, running_in
from weightship.targets.onnx.usage import load_card

Card = dict[str, Any]


@dataclass(frozen=True)
class Request:
    """What a folder is asked.

    Attributes:
        batches: Inputs for the graph alone.
        task_name: The task whose `examples` go through the card's code, if any do.
        main_input: The input that the folder's preprocessor makes, or None if it has none.
        limit: The number of tokens that the preprocessor's sample texts exceed.
        trusted: Whether the model's own code may run.
    """

    batches: Sequence[Batch]
    task_name: str | None
    examples: Sequence[Any]
    main_input: str | None
    limit: int | None
    trusted: bool


@dataclass(frozen=True)
class Findings:
    """What a folder gave for a `Request`.

    Attributes:
        outputs: The graph's outputs for each batch.
        answers: The card's answer to each example.
        prepared: The preprocessor's sample batches, by the library that loaded it.
    """

    outputs: list[Batch]
    answers: list[Any]
    prepared: dict[str, list[Batch]]


def run_folder(folder: Path, request: Request) -> Findings:
    """Runs the folder's graph, card and preprocessor, or raises CheckFailed if one does not run."""
    with running_in("onnxruntime"):
        if request.task_name:
            card = load_card(folder)
            session, answers = card["session"], ANSWER[request.task_name](card, request.examples)
        else:
            session, answers = import_onnxruntime().InferenceSession(folder / GRAPH), []
        names = [each.name for each in session.get_outputs()]
        outputs = [dict(zip(names, session.run(None, b), strict=True)) for b in request.batches]
        return Findings(outputs, answers, _prepare(folder, request))


def _prepare(folder: Path, request: Request) -> dict[str, list[Batch]]:
    """Returns the sample batches of the folder's preprocessor, by each library that can load it."""
    if request.main_input is None:
        return {}
    preprocessor = load_preprocessor(folder, request.main_input, request.trusted)
    found = {"transformers": sample_batches(preprocessor, request.main_input, request.limit)}
    if request.main_input == "input_ids" and preprocessor.is_fast:
        from tokenizers import Tokenizer

        alone = Tokenizer.from_file(str(folder / TOKENIZER))
        found["tokenizers"] = [
            {
                "input_ids": np.array([row.ids for row in rows]),
                "attention_mask": np.array([row.attention_mask for row in rows]),
                "token_type_ids": np.array([row.type_ids for row in rows]),
            }
            for rows in map(alone.encode_batch, sample_texts(request.limit))
        ]
    return found


def _in_batches(
    examples: Sequence[Any], key: Callable[[Any], object], answer: Callable[[list[Any]], Any]
) -> list[Any]:
    """Answers the examples that have the same `key` together, and returns the answers in order."""
    found: dict[Any, Any] = {}
    for each in dict.fromkeys(map(key, examples)):
        batch = [example for example in examples if key(example) == each]
        found |= dict(zip(batch, answer(batch), strict=True))
    return [found[example] for example in examples]


def _embed(card: Card, examples: Sequence[feature_extraction.Text]) -> list[np.ndarray]:
    """Embeds the texts with the card's code, in padded batches."""

    def embed(batch: list[feature_extraction.Text]) -> np.ndarray:
        """Embeds texts that have the same prompt."""
        named = filter(None, [batch[0].prompt_name])
        return card["embed"]([example.text for example in batch], *named)

    return _in_batches(examples, lambda each: (each.prompt_name, is_overlong(each.text)), embed)


def _score(card: Card, pairs: Sequence[text_ranking.Pair]) -> list[float]:
    """Scores the pairs with the card's code, in padded batches."""
    return _in_batches(
        pairs,
        lambda pair: is_overlong(pair.document),
        lambda batch: card["score"]([(pair.query, pair.document) for pair in batch]).tolist(),
    )


def _classify_texts(card: Card, examples: Sequence[Any]) -> list[Scores]:
    """Scores each text or pair with the card's code, alone, as `pipeline` does."""
    return [by_label(card["classify"]([example])[0]) for example in examples]


def _classify_pictures(card: Card, sizes: Sequence[Any]) -> list[Scores]:
    """Scores each picture with the card's code."""
    return [by_label(card["classify"](picture(size.width, size.height))) for size in sizes]


def _label(card: Card, texts: Sequence[str]) -> list[list[token_classification.LabelledToken]]:
    """Labels each text's tokens with the card's code."""
    return [
        [
            token_classification.LabelledToken(each["word"], each["entity"], float(each["score"]))
            for each in card["label"](text)
        ]
        for text in texts
    ]


def _transcribe(card: Card, sounds: Sequence[Any]) -> list[speech_recognition.Transcript]:
    """Transcribes each sound with the card's code."""
    waves = [voice(sound.seconds, card["extractor"].sampling_rate) for sound in sounds]
    return [speech_recognition.Transcript(card["transcribe"](w), card["listen"](w)) for w in waves]


# For each task of a traced model: how the card's code answers its examples.
ANSWER: dict[str, Callable[[Card, Sequence[Any]], list[Any]]] = {
    feature_extraction.TASK.name: _embed,
    text_ranking.TASK.name: _score,
    text_classification.TASK.name: _classify_texts,
    token_classification.TASK.name: _label,
    image_classification.TASK.name: _classify_pictures,
    speech_recognition.TASK.name: _transcribe,
}
