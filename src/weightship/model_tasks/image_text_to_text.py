"""The task of a vision-language model: it replies to a chat that holds a picture.

Such a model takes chats of text alone too, so whoever proves this task also proves
`text_generation`.
"""

import base64
import io
from collections.abc import Mapping, Sequence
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

    width: int
    height: int
    text: str = "What do you see?"

    def __str__(self) -> str:
        return f"a picture of {self.width} by {self.height}"

    def png_base64(self) -> str:
        """Returns the picture as servers take it: a PNG file, in base64."""
        png = io.BytesIO()
        picture(self.width, self.height).save(png, "PNG")
        return base64.b64encode(png.getvalue()).decode()

    def inputs(self, processor: Any) -> Any:
        """Returns the tensors that a model's `processor` makes of the question, as a chat."""
        image = {"type": "image", "image": picture(self.width, self.height)}
        messages = [{"role": "user", "content": [image, {"type": "text", "text": self.text}]}]
        render_chat(processor, messages, add_generation_prompt=True)  # Stops a template that loops.
        return processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )


@dataclass(frozen=True)
class FirstToken:
    """How a reply begins.

    Attributes:
        prompt_ids: The ids that the model reads, with the picture's placeholders.
        logits: The logits of the reply's first token.
    """

    prompt_ids: tuple[int, ...]
    logits: "np.ndarray"


# A processor that tiles scales a picture up first. A wide one then makes 5 tiles, and a square one
# 17. It also shows whether the picture is cropped, padded or stretched.
_QUESTION = PictureQuestion(448, 112)


def prepare(runnable: Runnable, questions: Sequence[PictureQuestion]) -> list[Any]:
    """Returns the tensors that the model's processor makes of each question."""
    try:
        processor = runnable.load_processor()
    except ImportError as error:  # Many need torchvision. The first sentence names the library.
        raise ImportError(str(error).partition(". ")[0]) from error
    return [question.inputs(processor) for question in questions]


def first_logits(module: Any, inputs: Mapping[str, Any]) -> "np.ndarray":
    """Has a running model generate one token from a processor's `inputs`. Returns its logits."""
    output = module.generate(
        **inputs,
        max_new_tokens=1,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        stop_strings=None,  # They would need the tokenizer.
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.logits[0][0].numpy()


def _reads_pictures(model: Model) -> bool:
    """Tells whether the model writes text, takes pixels, and has a processor to make them."""
    import inspect

    from weightship.model.architecture import architecture_of

    if not (text_generation.TASK.suits(model) and has_processor(model)):
        return False
    return "pixel_values" in inspect.signature(architecture_of(model).skeleton.forward).parameters


def _first_tokens(runnable: Runnable, questions: Sequence[PictureQuestion]) -> list[FirstToken]:
    """Has the model's processor prepare each question, and generates the reply's first token."""
    prepared, module = prepare(runnable, questions), runnable.load_module()
    return [
        FirstToken(tuple(inputs["input_ids"][0].tolist()), first_logits(module, inputs))
        for inputs in prepared
    ]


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
    examples=lambda model: (_QUESTION,),
    answer=_first_tokens,
    distance=_distance,
    check_release=text_generation.TASK.check_release,
    metric=text_generation.TASK.metric,
    usage=lambda model: f"import PIL.Image\n\n{_USAGE}",
    endpoint="/v1/chat/completions",
)
