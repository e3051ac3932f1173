"""The conversations on which a chat model is proven, and the prompts that transformers makes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from weightship.chat_templates import ChatRejected, render_chat
from weightship.client.witness.settings import WITHOUT_DATE
from weightship.inference.chat import render
from weightship.model.vocabulary.chat_template import in_parts


@dataclass(frozen=True)
class Chat:
    """A request to a chat model, in the form that `apply_chat_template` takes.

    Attributes:
        about: What the chat tries, for messages.
        tools: The definitions of the functions that the model may call.
        variables: Further variables for the template, such as `enable_thinking`.
    """

    about: str
    messages: tuple[Mapping[str, Any], ...]
    tools: tuple[Mapping[str, Any], ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.about

    def prompt(self, tokenizer: Any, **variables: Any) -> str | None:
        """Returns the text that asks for a reply, or None if the template rejects this chat.

        `variables` are given to the template, beside the chat's own.
        """
        return render(tokenizer, self.messages, **self._options(variables))

    def rendered(self, tokenizer: Any, template: str | None = None, **variables: Any) -> str | None:
        """Returns the chat as text that is the same on any day, or None if the template rejects it.

        The text asks for a reply, unless the chat ends with one. A template that writes the date
        writes its pattern instead. `template` is by default the tokenizer's own for this chat.
        """
        try:
            template = tokenizer.get_chat_template(template, list(self.tools) or None)
        except Exception:  # It has none, or only named ones, and each class says so in its own way.
            return None
        try:
            return render_chat(
                tokenizer,
                self.messages,
                chat_template=WITHOUT_DATE + template,
                add_generation_prompt=self.messages[-1]["role"] != "assistant",
                **self._options(variables),
            )
        except ChatRejected:
            return None

    def in_parts(self) -> "Chat":
        """Returns the chat with each text as a list of parts, the form that processors take."""
        return replace(self, messages=in_parts(self.messages))

    def _options(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what the template is given beside the messages: tools, and further variables."""
        tools = {"tools": list(self.tools)} if self.tools else {}
        return {**tools, **variables, **self.variables}


_WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Gives today's weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Such as Zürich."}},
            "required": ["city"],
        },
    },
}
_CALL_ID = "call00001"  # Mistral's templates take only nine letters and digits.
_QUESTION = {"role": "user", "content": "Do I need a coat in São Paulo today?"}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {
            "id": _CALL_ID,
            "type": "function",
            "function": {"name": "get_weather", "arguments": {"city": "São Paulo"}},
        }
    ],
}
_RESULT = {"role": "tool", "tool_call_id": _CALL_ID, "name": "get_weather", "content": "28 °C, dry"}

SEVERAL_TURNS = Chat(
    "several turns",
    (
        _QUESTION,
        {"role": "assistant", "content": "No, it's warm."},
        {"role": "user", "content": "And at 7:45 tomorrow?"},
    ),
)
TOOL_RESULT = Chat("a tool call and its result", (_QUESTION, _CALL, _RESULT), tools=(_WEATHER,))

CHATS = (
    Chat("one question", (_QUESTION,)),
    Chat("a system prompt", ({"role": "system", "content": "Answer in one line."}, _QUESTION)),
    SEVERAL_TURNS,
    Chat("tool definitions", (_QUESTION,), tools=(_WEATHER,)),
    TOOL_RESULT,
    Chat("thinking on", (_QUESTION,), variables={"enable_thinking": True}),
    Chat("thinking off", (_QUESTION,), variables={"enable_thinking": False}),
)
