"""The conversations on which a chat model is proven, and the prompts that transformers makes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from weightship.inference.chat import render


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
        tools = {"tools": list(self.tools)} if self.tools else {}
        return render(tokenizer, self.messages, **{**tools, **variables, **self.variables})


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

CHATS = (
    Chat("one question", (_QUESTION,)),
    Chat("a system prompt", ({"role": "system", "content": "Answer in one line."}, _QUESTION)),
    Chat(
        "several turns",
        (
            _QUESTION,
            {"role": "assistant", "content": "No, it's warm."},
            {"role": "user", "content": "And at 7:45 tomorrow?"},
        ),
    ),
    Chat("tool definitions", (_QUESTION,), tools=(_WEATHER,)),
    Chat("a tool call and its result", (_QUESTION, _CALL, _RESULT), tools=(_WEATHER,)),
    Chat("thinking on", (_QUESTION,), variables={"enable_thinking": True}),
    Chat("thinking off", (_QUESTION,), variables={"enable_thinking": False}),
)
