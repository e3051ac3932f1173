"""The task of an image classifier: `pipeline` gives a picture a probability for each label."""

from collections.abc import Sequence
from dataclasses import dataclass

from weightship.inference.clients import Runnable, has_processor
from weightship.metrics import image_accuracy
from weightship.model.model import Model
from weightship.model_tasks.examples import picture
from weightship.model_tasks.task import ModelTask
from weightship.model_tasks.text_classification import Scores, by_label, scores_distance

NAME = "image-classification"

_USAGE = """\
classify = transformers.pipeline("image-classification", model=model, image_processor=folder)
answer = classify("photo.jpg")"""


@dataclass(frozen=True)
class Picture:
    """The built-in picture, drawn at this size in pixels."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"a picture of {self.width} by {self.height}"


def _classifies_pictures(model: Model) -> bool:
    """Tells whether the model has a head for whole pictures, and a processor to prepare them."""
    from weightship.model.architecture import architecture_of

    return "ForImageClassification" in architecture_of(model).name and has_processor(model)


def _classify(runnable: Runnable, examples: Sequence[Picture]) -> list[Scores]:
    """Scores each picture for all of the model's labels with `pipeline`."""
    classify = runnable.load_pipeline(NAME, "image_processor")
    pictures = [picture(example.width, example.height) for example in examples]
    return list(map(by_label, classify(pictures, top_k=classify.model.config.num_labels)))


TASK = ModelTask(
    name=NAME,
    needs="an image classifier with an image processor",
    suits=_classifies_pictures,
    examples=lambda model: (Picture(320, 240), Picture(90, 150)),
    answer=_classify,
    distance=scores_distance,
    metric=image_accuracy.METRIC,
    usage=lambda model: _USAGE,
)
