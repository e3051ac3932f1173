"""The task of a vision-language model: it replies to a chat that holds a picture.

Such a model takes chats of text alone too, so whoever proves this task also proves
`text_generation`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Any

from weightship.chat_templates import render_chat
from weightship.inference.clients import Runnable, has_processor
from weightship.model.model import Model
from weightship.model_tasks import text_generation
from weightship.model_tasks.examples import picture
from weightship.model_tasks.task import ModelTask

if TYPE_CHECKING:
    import numpy as np

_USAGE = """image = PIL.Image.open("photo.jpg")
content = [{"type": "image", "image": image}, {"type": "text", "text": "What is this?"}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
)
output = model.generate(**inputs, max_new_tokens=64)
answer = processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)"""


@dataclass(frozen=True)
class PictureQuestion:
    """A question about the built-in picture, which is drawn at this size in pixels."""

    text: str
    width: int
    height: int

    def __str__(self) -> str:
        return f"a picture of {self.width} by {self.height}"

    def messages(self) -> list[dict[str, Any]]:
        """Returns the question as a chat, in the form that a processor takes."""
        image = {"type": "image", "image": picture(self.width, self.height)}
        return [{"role": "user", "content": [image, {"type": "text", "text": self.text}]}]


@dataclass(frozen=True)
class FirstToken:
    """How a reply begins.

    Attributes:
        prompt_ids: The ids that the model reads, with the picture's placeholders.
        logits: The logits of the reply's first token.
    """

    prompt_ids: tuple[int, ...]
    logits: "np.ndarray"


def _reads_pictures(model: Model) -> bool:
    """Tells whether the model writes text, takes pixels, and has a processor to make them."""
    import inspect

    from weightship.model.architecture import architecture_of

    if not (text_generation.TASK.suits(model) and has_processor(model)):
        return False
    return "pixel_values" in inspect.signature(architecture_of(model).skeleton.forward).parameters


def _first_tokens(runnable: Runnable, questions: Sequence[PictureQuestion]) -> list[FirstToken]:
    """Has the model's processor prepare each question, and generates the reply's first token."""
    processor, module, answers = runnable.load_processor(), runnable.load_module(), []
    for question in questions:
        messages = question.messages()
        render_chat(processor, messages, add_generation_prompt=True)  # Stops a template that loops.
        inputs = processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        output = module.generate(
            **inputs,
            max_new_tokens=1,
            do_sample=False,
            num_beams=1,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = tuple(inputs["input_ids"][0].tolist())
        answers.append(FirstToken(ids, output.logits[0][0].numpy()))
    return answers


def _distance(expected: FirstToken, found: FirstToken) -> float:
    """Returns the relative error of the logits, or infinity if the prompts' ids differ."""
    from weightship.inference.measures import logit_distance

    if expected.prompt_ids != found.prompt_ids:
        return inf
    return logit_distance([expected.logits], [found.logits]).error


TASK = ModelTask(
    name="image-text-to-text",
    needs="a vision-language model with a processor",
    suits=_reads_pictures,
    narrows=("text-generation",),
    examples=lambda model: (PictureQuestion("What do you see?", 224, 224),),
    answer=_first_tokens,
    distance=_distance,
    check_release=text_generation.TASK.check_release,
    metric=text_generation.TASK.metric,
    usage=lambda model: f"import PIL.Image\n\n{_USAGE}",
    endpoint="/v1/chat/completions",
)
