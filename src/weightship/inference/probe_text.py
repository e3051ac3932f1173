"""The tokens on which a GGUF file is compared with the saved model."""

import random
from typing import Any

from weightship.inference.chat import conversation, encode, render
from weightship.model.model import Model

TEXT_TOKENS = 288
_FURTHER_TOKENS = 32

_TURNS = (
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


def probe_ids(model: Model, tokenizer: Any) -> tuple[list[int], int]:
    """A chat, the last added tokens, and seeded ids. The number is the length of the chat."""
    config = model.json().get("text_config") or model.json()
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    length = min(positions or TEXT_TOKENS + _FURTHER_TOKENS, TEXT_TOKENS + _FURTHER_TOKENS)
    chat = render(tokenizer, conversation(["user", "assistant"] * len(_TURNS), _TURNS))
    text = encode(tokenizer, chat) if chat else tokenizer.encode("\n\n".join(_TURNS), verbose=False)
    # In a model that also sees or hears, these stand for what its towers give.
    kinds = ("image_token_i", "video_token_i", "audio_token_i")
    placeholders = [value for key, value in model.json().items() if key.startswith(kinds)]
    size = min(len(tokenizer), config.get("vocab_size") or len(tokenizer))
    added = sorted(tokenizer.added_tokens_decoder)[-_FURTHER_TOKENS // 2 :]
    further = [*added, *random.Random(0).choices(range(size), k=length)]
    text = text[: length * TEXT_TOKENS // (TEXT_TOKENS + _FURTHER_TOKENS)]
    further = [index for index in further if index < size and index not in placeholders]
    return [*text, *further][:length], len(text)
