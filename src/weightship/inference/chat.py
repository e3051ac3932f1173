"""Turns conversations into token ids as transformers does, and tells where a reply ends.

`probe_ids` makes the fixed input on which an export is compared with the saved model. The module
imports no torch.
"""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from weightship.chat_templates import ChatRejected, render_chat
from weightship.checkpoints.files.known_names import GENERATION_CONFIG
from weightship.model.model import Model, as_list
from weightship.model.vocabulary.tokenizer import has_tokenizer

Message = Mapping[str, Any]

TEXT_TOKENS = 288
_FURTHER_TOKENS = 32

_PROBE_TURNS = (
    "Why does bread rise, and what should I do if mine stays flat?",
    "Yeast feeds on the sugars in flour and gives off carbon dioxide, which the gluten traps in "
    "small bubbles. If the loaf stays flat, check three things. First, the yeast may be old: stir "
    "a spoonful into warm water and see whether it foams within ten minutes. Second, the kitchen "
    "may be too cold, since dough rises best at about 25 degrees. Third, you may have added salt "
    "straight onto the yeast.",
    "Thanks. Now write a Python function that scales a recipe from 4 servings to any number.",
    "def scale(ingredients, servings):\n    factor = servings / 4\n    return {name: amount * "
    "factor for name, amount in ingredients.items()}\n\nWith 500 g of flour and 6 servings, it "
    "returns 750 g.",
    "How would I ask for a loaf in Spanish and in German?",
    'In Spanish: "¿Me da una barra de pan, por favor?" In German: "Ich hätte gern ein Brot, '
    'bitte." In both countries it is polite to greet the baker first.',
    "One more thing. The ferry leaves at 7:45 and the crossing takes 95 minutes. The bakery on "
    "the island opens at nine, and it is a quarter of an hour's walk from the harbour. Will it be "
    "open when I get there, and is there time to catch the boat back at half past ten? Explain "
    "your reasoning step by step, and then sum it up in one sentence.",
)


def conversation(roles: Sequence[str], contents: Sequence[str]) -> list[dict[str, str]]:
    """Pairs roles with contents as chat messages, for as many as the shorter sequence has."""
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


def render(tokenizer: Any, messages: Sequence[Message], **variables: Any) -> str | None:
    """Returns the prompt that asks for the assistant's reply to these messages.

    Returns None if the tokenizer has no chat template, or the template rejects the messages.
    `variables` are passed to the template.
    """
    try:
        return render_chat(tokenizer, messages, add_generation_prompt=True, **variables)
    except ChatRejected:
        return None


def encode(tokenizer: Any, text: str) -> list[int]:
    """Returns the ids of a rendered prompt, adding no special tokens: the template has done so."""
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def stop_ids(model: Model, tokenizer: Any) -> list[int]:
    """Returns the tokenizer's EOS id, and then every other id at which `generate` stops.

    The others are the `eos_token_id` of the generation config, or else of the config. Ids that the
    tokenizer lacks are left out.
    """
    config = model.json()
    sources = (model.json(GENERATION_CONFIG), config, config.get("text_config") or {})
    named: Any = next(
        (ids for each in sources if (ids := each.get("eos_token_id")) is not None), []
    )
    ids = [tokenizer.eos_token_id, *as_list(named)]
    return [i for i in dict.fromkeys(ids) if isinstance(i, int) and 0 <= i < len(tokenizer)]


def probe_ids(model: Model, tokenizer: Any, sample: Sequence[int] = ()) -> tuple[list[int], int]:
    """Returns test token ids for comparing an export with its model, and how many are natural text.

    The natural text is `sample`, or else a built-in chat. Then come the last 16 added tokens, and
    seeded random ids. There are at most 320, and fewer if the model's context is shorter. Without a
    tokenizer, the random ids stand for the text too.
    """
    config = model.json().get("text_config") or model.json()
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    length = min(positions or TEXT_TOKENS + _FURTHER_TOKENS, TEXT_TOKENS + _FURTHER_TOKENS)
    chat = render(tokenizer, conversation(["user", "assistant"] * len(_PROBE_TURNS), _PROBE_TURNS))
    text = sample or (
        encode(tokenizer, chat)
        if chat
        else tokenizer.encode("\n\n".join(_PROBE_TURNS), verbose=False)
    )
    # A multimodal model replaces these ids with the features of its towers, so they are left out.
    kinds = ("image_token_i", "video_token_i", "audio_token_i")
    placeholders = [value for key, value in model.json().items() if key.startswith(kinds)]
    text = [index for index in text if index not in placeholders]
    rows = config.get("vocab_size") or len(tokenizer)
    # For a model without tokenizer files, transformers makes one up that has next to no tokens.
    size, text = (min(len(tokenizer), rows), text) if has_tokenizer(model) else (rows, [])
    added = sorted(tokenizer.added_tokens_decoder)[-_FURTHER_TOKENS // 2 :]
    further = [*added, *random.Random(0).choices(range(size), k=length)]
    text = text[: length * TEXT_TOKENS // (TEXT_TOKENS + _FURTHER_TOKENS)]
    further = [index for index in further if index < size and index not in placeholders]
    ids = [*text, *further][:length]
    return ids, len(text or ids)
