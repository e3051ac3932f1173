"""The chance that `generate` stops where a held-out response ends.

The model is given the whole response, and then the tokens with which its template closes the turn.
At each of those places, its generation config decides which tokens may come, and which ones stop.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from weightship.evaluation.metrics.loss.passages import Response
from weightship.model.model import as_list

MAX_CLOSING_TOKENS = 8
# Far beyond any closing, so that no rule for the last token of a generation applies.
_ROOM_FOR_NEW_TOKENS = 1 << 20
# A chat model never stops if its chance is below this, and also this many times below its chance of
# a typical token. The second spares a model that predicts nothing well, which loss judges.
_NEVER = 0.005
_TIMES_BELOW_A_TYPICAL_TOKEN = 30


@dataclass
class Ending:
    """The end of one response. `note` takes the logits at each of `places`, in any order.

    Attributes:
        ids: The tokens of the conversation or, with an encoder, those of the decoder.
        source: The encoder's tokens, if there is one.
    """

    module: Any
    tokenizer: Any
    ids: Sequence[int]
    response: Response
    source: Sequence[int] | None = None
    _chances: dict[int, tuple[float, float]] = field(default_factory=dict)
    _processors: Any = None

    @property
    def places(self) -> range:
        """The closing's tokens, and the place after them unless one of them stops."""
        closing, end = max(self.response.closing, 1), self.response.end
        stop = next((place for place in range(closing, end) if self._stops_at(place)), end)
        return range(max(closing, stop - MAX_CLOSING_TOKENS), stop + 1)

    @property
    def is_closed_by_a_stop(self) -> bool:
        """Whether `generate` would stop if the model closed the turn just as its template does."""
        return self.response.end not in self.places

    def note(self, place: int, logits: torch.Tensor) -> None:
        if self._processors is None:
            prompt = self.source or self.ids[: max(self.response.start, 1)]
            self._processors = _logits_processors(self.module, prompt)
        if self._processors:
            before = torch.tensor([self.ids[:place]], device=logits.device)
            logits = self._processors(before, logits[None].clone())[0]
        chances = logits.softmax(-1).nan_to_num()
        stops = {token for token in stop_ids(self.module) if 0 <= token < len(chances)}
        going_on = 0.0
        if place < self.response.end and self._stops_at(place):
            stops.add(self.ids[place])
        elif place < self.response.end:
            going_on = float(chances[self.ids[place]])
        self._chances[place] = float(chances[sorted(stops)].sum()), going_on

    @property
    def chance(self) -> float:
        if self._is_cut_short():
            return 0.0
        total, reached = 0.0, 1.0
        for _, (stopping, going_on) in sorted(self._chances.items()):
            total, reached = total + reached * stopping, reached * going_on
        return min(total, 1.0)

    def _stops_at(self, place: int) -> bool:
        if self.ids[place] in stop_ids(self.module):
            return True
        strings = _stop_strings(self.module)
        # A stop string may start in the response's last tokens.
        start = max(place - MAX_CLOSING_TOKENS, self.response.start)
        text = self.tokenizer.decode(self.ids[start : place + 1]) if strings else ""
        return any(string in text for string in strings)

    def _is_cut_short(self) -> bool:
        """Whether `generate` would end too early: at a stop in the text, or at its length limit."""
        text = self.response.text.strip()
        ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        has_stop_string = any(string in text[:-1] for string in _stop_strings(self.module))
        is_too_long = len(ids) > (self.module.generation_config.max_new_tokens or math.inf)
        return is_too_long or has_stop_string or not set(stop_ids(self.module)).isdisjoint(ids[:-1])


def never_stops(chance: float, loss: float) -> bool:
    """Whether a model with this mean chance and this loss per token has not learnt to stop."""
    return chance < min(_NEVER, math.exp(-loss) / _TIMES_BELOW_A_TYPICAL_TOKEN)


def stop_ids(module: Any) -> list[int]:
    """Returns the tokens at which `generate` stops. The tokenizer's EOS need not be among them."""
    return as_list(module.generation_config.eos_token_id)


def _stop_strings(module: Any) -> list[str]:
    return as_list(module.generation_config.stop_strings)


def _logits_processors(module: Any, prompt: Sequence[int]) -> Any:
    """Asks `generate` for its rules on this prompt, such as suppressed tokens or a least length.

    Those for sampling are left out, since each client sets its own.
    """

    def rules_alone(_model: Any, _ids: Any, logits_processor: Any, **_further: Any) -> Any:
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
