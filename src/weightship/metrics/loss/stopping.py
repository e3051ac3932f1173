"""Works out the chance that `generate` stops where a held-out response ends.

The model is given the whole response, and then the tokens with which its template closes the turn.
At each of those positions, its generation config decides which tokens may come, and which ones
stop.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from weightship.metrics.loss.passages import ResponseSpan
from weightship.model.model import as_list

MAX_CLOSING_TOKENS = 8
# Far beyond any closing, so that no rule for the last token of a generation applies.
_ROOM_FOR_NEW_TOKENS = 1 << 20
# A chat model never stops if its chance is below this, and also this many times below its chance of
# a typical token. The second test spares a model that predicts nothing well: its loss shows that.
_NEVER = 0.005
_TIMES_BELOW_A_TYPICAL_TOKEN = 30


@dataclass
class ResponseEnding:
    """Adds up the chance that a model stops at the end of one response.

    Call `add_logits` for each of `positions`, in any order, and then read `chance`.

    Attributes:
        module: The transformers model, whose generation config decides what stops.
        ids: The tokens of the conversation or, with an encoder, those of the decoder.
        response: Where the response lies among `ids`.
        source: The encoder's tokens, if there is an encoder.
    """

    module: Any
    tokenizer: Any
    ids: Sequence[int]
    response: ResponseSpan
    source: Sequence[int] | None = None
    _chances: dict[int, tuple[float, float]] = field(default_factory=dict)
    _processors: Any = None

    @property
    def positions(self) -> range:
        """The token positions at which the model may end the response. Each needs logits.

        They cover the tokens with which the chat template closes the turn, up to the first stop
        token. If no stop token is among them, the position after the turn is included. Of a long
        closing, only the last `MAX_CLOSING_TOKENS` before the stop count.
        """
        closing, end = max(self.response.closing, 1), self.response.end
        stop = next(
            (position for position in range(closing, end) if self._is_stop_at(position)), end
        )
        return range(max(closing, stop - MAX_CLOSING_TOKENS), stop + 1)

    @property
    def is_closed_by_a_stop(self) -> bool:
        """Whether the tokens with which the chat template closes the turn make `generate` stop."""
        return self.response.end not in self.positions

    def add_logits(self, position: int, logits: torch.Tensor) -> None:
        """Records the chance that the model stops at the token `position`, and that it goes on.

        Going on means giving the token that the chat template has there. `logits` are those that
        predict the token at that position. The generation config's rules, such as suppressed
        tokens, are applied to them first.
        """
        if self._processors is None:
            prompt = self.source or self.ids[: max(self.response.start, 1)]
            self._processors = logits_processors(self.module, prompt)
        if self._processors:
            before = torch.tensor([self.ids[:position]], device=logits.device)
            logits = self._processors(before, logits[None].clone())[0]
        chances = logits.softmax(-1).nan_to_num()
        stops = {token for token in stop_ids(self.module) if 0 <= token < len(chances)}
        going_on = 0.0
        if position < self.response.end and self._is_stop_at(position):
            stops.add(self.ids[position])
        elif position < self.response.end:
            going_on = float(chances[self.ids[position]])
        self._chances[position] = float(chances[sorted(stops)].sum()), going_on

    @property
    def chance(self) -> float:
        """The chance that `generate` stops at the end of this response.

        It sums, over the tokens with which the chat template closes the turn, the chance of
        reaching that token and stopping there. It is zero if `generate` would have ended before the
        response did.
        """
        if self._is_cut_short():
            return 0.0
        total, reached = 0.0, 1.0
        for _, (stopping, going_on) in sorted(self._chances.items()):
            total, reached = total + reached * stopping, reached * going_on
        return min(total, 1.0)

    def _is_stop_at(self, position: int) -> bool:
        """Tells whether `ids[position]` is a stop token, or the text up to it has a stop string.

        That text goes back at most `MAX_CLOSING_TOKENS` tokens, and stays within the response.
        """
        if self.ids[position] in stop_ids(self.module):
            return True
        strings = stop_strings(self.module)
        # A stop string may start in the response's last tokens.
        start = max(position - MAX_CLOSING_TOKENS, self.response.start)
        text = self.tokenizer.decode(self.ids[start : position + 1]) if strings else ""
        return any(string in text for string in strings)

    def _is_cut_short(self) -> bool:
        """Tells whether `generate` would end before the response is complete.

        It would if the response holds a stop token or a stop string before its end, or is longer
        than `max_new_tokens`.
        """
        text = self.response.text.strip()
        ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        has_stop_string = any(string in text[:-1] for string in stop_strings(self.module))
        is_too_long = len(ids) > (self.module.generation_config.max_new_tokens or math.inf)
        return is_too_long or has_stop_string or not set(stop_ids(self.module)).isdisjoint(ids[:-1])


def has_not_learnt_to_stop(chance: float, loss: float) -> bool:
    """Tells whether a model's mean `chance` of ending a response is so low that it never stops.

    The chance must be below 0.5%, and also far below `exp(-loss)`, the model's chance of a typical
    token. That spares a model that predicts nothing well.
    """
    return chance < min(_NEVER, math.exp(-loss) / _TIMES_BELOW_A_TYPICAL_TOKEN)


def stop_ids(module: Any) -> list[int]:
    """Returns the tokens at which `generate` stops. The tokenizer's EOS need not be among them."""
    return as_list(module.generation_config.eos_token_id)


def stop_strings(module: Any) -> list[str]:
    """Returns the strings at which `generate` stops."""
    return as_list(module.generation_config.stop_strings)


def logits_processors(module: Any, prompt: Sequence[int]) -> Any:
    """Returns the logits processors that `generate` would apply after this prompt.

    They hold rules such as suppressed tokens or a minimum length. `generate` is called only to
    build them, and generates nothing. Those for sampling are left out, since each client sets its
    own.
    """

    def rules_alone(_model: Any, _ids: Any, logits_processor: Any, **_further: Any) -> Any:
        """Stands in for the decoding loop of `generate`, and returns its logits processors."""
        return logits_processor

    ids = torch.tensor([prompt], device=module.device)
    return module.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        custom_generate=rules_alone,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        guidance_scale=None,
        stop_strings=None,
        cache_implementation=None,
        use_cache=False,
        max_new_tokens=_ROOM_FOR_NEW_TOKENS,
    )
