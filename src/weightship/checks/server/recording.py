"""Records how the saved model and its rivals answer the probes, for `verify --server`.

An export runs the same probes in its own runtime, and makes its record with `recorded_predictions`
or `recorded_answers`. torch is imported on use.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checks.server.outputs import (
    Output,
    by_id,
    distance,
    sentence_numbers,
    text_digest,
)
from weightship.checks.server.probes import picture_passage, probes_for, sentence_examples
from weightship.checks.task_answers import ask
from weightship.errors import CheckFailed, InputError
from weightship.inference.clients import runnable_around
from weightship.inference.predictions import (
    Predictions,
    predict,
    predict_after_picture,
    rounding_activations,
)
from weightship.model.libraries import explained, isolated
from weightship.model.plan import Adapted, Plan
from weightship.model_tasks import image_text_to_text
from weightship.model_tasks.registry import task_of
from weightship.release.evidence import SAVED, Evidence, Probes, Recorded, pack

_log = logging.getLogger(__name__)


def recorded_predictions(predictions: Predictions, tokenizer: Any) -> Recorded:
    """Returns the record of a text generator's predictions, with the noise that they show."""
    tables = predictions.tokens
    ids = {index for table in tables.values() for row in table for index, _ in row}
    known = len(tokenizer)
    digests = {i: text_digest(tokenizer.decode([i]) if i < known else "") for i in ids}
    first = next(iter(tables.values()), ())
    return Recorded(
        tables={
            key: pack(n for row in table for i, logprob in row for n in (i, digests[i], logprob))
            for key, table in tables.items()
        },
        noise=_noise(map(by_id, first), map(by_id, predictions.again)),
    )


def recorded_answers(probes: Probes, answers: Sequence[Any], again: Sequence[Any] = ()) -> Recorded:
    """Returns the record of an embedder's or a reranker's answers to the probes' texts.

    `again` has the same answers as other arithmetic gives them, if they were measured.
    """
    rows, noisy = ([sentence_numbers(answer) for answer in each] for each in (answers, again))
    outputs = ([Output(dict(enumerate(row))) for row in each] for each in (rows, noisy))
    return Recorded(
        tables={probes.texts_key: pack(n for row in rows for n in row)}, noise=_noise(*outputs)
    )


def with_models(known: Evidence | None, found: Evidence | None) -> Evidence | None:
    """Returns the evidence of one release that two steps have recorded, the exports and the model.

    Only the saved model's probes have a picture, so that record has the more passages.
    """
    if not (known and found):
        return known or found
    fuller = found if SAVED in found.models else known
    return fuller.model_copy(update={"models": known.models | found.models})


class ProbeRecording:
    """The recording of the saved model's and its base's answers, as `PreparedWork`.

    Args:
        saved: The release as it was read back from its files.
        tokenizer: The release's tokenizer, or None if it has none.
    """

    def __init__(self, plan: Plan, saved: Adapted, tokenizer: Any) -> None:
        from weightship.inference.passes import passes_of

        self._saved = self._base = None
        with _skipped_on_failure(SAVED):
            if asking := Asking.of(plan, saved, tokenizer):
                _log.info("Recording answers, for `weightship verify --server`")
                self._probes, self._saved = asking.probes, asking.load(saved, with_noise=True)
                with _skipped_on_failure("its base"):
                    self._base = asking.load(base) if (base := _base_of(plan)) else None
        self.passes = passes_of(self._saved, self._base)

    def result(self) -> Evidence | None:
        """Returns the evidence for release.json, or None if the model could not be asked."""
        saved = recorded_or_none(self._saved, SAVED)
        base = recorded_or_none(self._base, "its base")
        return Evidence(probes=self._probes, models={SAVED: saved}, base=base) if saved else None


class Asking:
    """The probes of one release, ready to be put to its saved model or to another."""

    def __init__(self, plan: Plan, probes: Probes, tokenizer: Any) -> None:
        self.probes, self._task, self._tokenizer = probes, task_of(plan), tokenizer
        self._picture: Mapping[str, Any] = {}

    @classmethod
    def of(cls, plan: Plan, saved: Adapted, tokenizer: Any) -> "Asking | None":
        """Returns the probes for a release, or None if no server has an endpoint for its task."""
        task = task_of(plan)
        if (probes := probes_for(plan.release.model, task, tokenizer)) is None:
            return None
        asking = cls(plan, probes, tokenizer)
        if task is image_text_to_text.TASK and not probes.is_dated:
            with _skipped_on_failure("a picture"), runnable_around(saved.model, object) as runnable:
                passage, asking._picture = picture_passage(runnable.load_processor())
                asking.probes = probes.model_copy(update={"passages": (*probes.passages, passage)})
        return asking

    def load(self, adapted: Adapted, *, with_noise: bool = False) -> "ModelAnswers":
        """Loads a model with its weights on disk, and returns the work of asking it."""
        from weightship.inference.building import instantiate
        from weightship.inference.passes import ForwardPass

        with isolated():
            module = instantiate(adapted, streamed=True)
        if self.probes.texts:  # Their libraries load parts of the model, so they get no thread.
            return ModelAnswers([], lambda: self._answers(adapted, module, with_noise))
        run = ForwardPass(self._predictions, module, with_noise)
        return ModelAnswers([run], lambda: recorded_predictions(run.result(), self._tokenizer))

    def _predictions(self, module: Any, with_noise: bool) -> Predictions:
        """Runs a text generator on each passage for whose tokens it has rows."""
        rows = module.get_input_embeddings().weight.shape[0]
        texts = [p for p in self.probes.passages if not p.has_picture and max(p.token_ids()) < rows]
        found = predict(module, texts, with_noise=with_noise)
        tokens = dict(found.tokens)
        for passage in (each for each in self.probes.passages if each.has_picture):
            tokens[passage.key] = predict_after_picture(module, passage, self._picture)
        return replace(found, tokens=tokens)

    def _answers(self, adapted: Adapted, module: Any, with_noise: bool) -> Recorded:
        """Has an embedder or a reranker answer through the call that its users make."""
        assert self._task is not None
        examples, again = sentence_examples(self.probes), []
        with runnable_around(adapted.model, lambda: module) as runnable:
            answers = ask(self._task, runnable, examples)
            if with_noise:
                with rounding_activations(module):
                    again = ask(self._task, runnable, examples)
        return recorded_answers(self.probes, answers, again)


class ModelAnswers:
    """The work of asking one loaded model, as `PreparedWork`."""

    def __init__(self, passes: Sequence[Any], record: Callable[[], Recorded]) -> None:
        self.passes, self._record = passes, record

    def result(self) -> Recorded:
        """Runs the model, unless that is done, and returns the record of its answers."""
        import torch

        with isolated(), torch.no_grad():
            return self._record()


def recorded_or_none(answers: ModelAnswers | None, label: str) -> Recorded | None:
    """Returns the record of a model's answers, or None if it gave none."""
    with _skipped_on_failure(label):
        recorded = answers.result() if answers else None
        return recorded if recorded and recorded.tables else None
    return None


def record_saved(plan: Plan, folder: Path) -> Evidence | None:
    """Records the answers of the model in `folder` and of its base, with no behaviour check."""
    from weightship.checks.independent_reader import read_release

    return ProbeRecording(plan, read_release(plan, folder), tokenizer_if_any(plan)).result()


def record_other_release(plan: Plan, location: str) -> Recorded | None:
    """Puts the probes of the planned release to the weights of the one at `location`.

    Returns None if those cannot be run as a model of the same kind.
    """
    from weightship.checks.independent_reader import read_release

    with _skipped_on_failure(location):
        asking = Asking.of(plan, other := read_release(plan, location), tokenizer_if_any(plan))
        return recorded_or_none(asking.load(other) if asking else None, location)
    return None


def tokenizer_if_any(plan: Plan) -> Any:
    """Loads the planned release's tokenizer, or returns None if it has none."""
    from weightship.model.vocabulary.tokenizer import has_tokenizer, load_tokenizer

    model = plan.release.model
    return load_tokenizer(model) if has_tokenizer(model) else None


def _base_of(plan: Plan) -> Adapted | None:
    """Returns the model that training started from, if its weights are among the run's inputs."""
    from weightship.checks.independent_reader import read_stored_tensors

    if plan.source.adapters:
        return Adapted(plan.source.model)
    base: Checkpoint | None = plan.inputs.base
    if base is None or not base.weights.tensors:
        return None
    tensors = read_stored_tensors(base)
    return Adapted(replace(plan.source.model, label=base.label, tensors=tensors, files=base.files))


def _noise(exact: Iterable[Output], again: Iterable[Output]) -> float | None:
    """Returns how far two runs of a model are apart, or None if there is no second run.

    That is the upper quartile over the positions. Where rounding changes the answer at only some of
    them, a median would swing between all and nothing.
    """
    distances = sorted(distance(*pair) for pair in zip(exact, again, strict=False))
    is_measured = distances and all(map(math.isfinite, distances))
    return distances[3 * len(distances) // 4] if is_measured else None


@contextlib.contextmanager
def _skipped_on_failure(subject: str) -> Iterator[None]:
    """Logs and suppresses a failure to ask a model, which then has no record."""
    try:
        with explained("The probes cannot be put to it"):
            yield
    # Not every model can be streamed, nor is every base of the release's kind.
    except (InputError, CheckFailed) as error:
        _log.info("No answers are recorded for %s. %s", subject, error)
