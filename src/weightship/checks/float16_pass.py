"""Checks that a release which will be served in float16 gives finite outputs in that dtype.

transformers runs it with its default attention, as it would for a user.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from weightship.checks.float16 import LARGEST, NAME, USE_BFLOAT16, loads_in_float16, overflow_error
from weightship.checks.loaded_models import (
    SourceAndRelease,
    main_inputs,
    probe_token_ids,
    tower_inputs,
)
from weightship.checks.probed_part import probed_part
from weightship.errors import Error
from weightship.inference.building import instantiate
from weightship.inference.chat import conversation, encode, render
from weightship.inference.overflow import OverflowReport, run_watching_overflow
from weightship.inference.passes import ForwardPass
from weightship.model.plan import Adapted, Plan
from weightship.model.vocab_size import vocab_size
from weightship.release.manifest import Check, passed

_GREETING = "Hello!"
_MAX_OPENING_TOKENS = 64
_MERGE_HINT = (
    "An adapter runs in the dtype of its base. Remove lora.merge: false and set serving.dtype: "
    "bfloat16, or set base to a copy in bfloat16."
)


def opening_ids(tokenizer: Any) -> list[int]:
    """Returns at most the first 64 token ids of a chat request that says "Hello!".

    If the tokenizer has no chat template that renders it, the greeting just gets the special
    tokens, such as BOS. The float16 check needs a request's first tokens, because activations are
    largest at them. Without a tokenizer, the list is empty.
    """
    if tokenizer is None:
        return []
    chat = render(tokenizer, conversation(["user"], [_GREETING]))
    return (encode(tokenizer, chat) if chat else tokenizer.encode(_GREETING))[:_MAX_OPENING_TOKENS]


class Float16Check:
    """The check that a model and its towers stay finite in float16, as `PreparedWork`.

    `part` names the submodule that takes `inputs`, and is "" for the whole model. `hint` tells the
    user what to do about an overflow.
    """

    def __init__(self, model: Any, part: str, inputs: Mapping[str, Any], hint: str) -> None:
        self._hint = hint
        self.passes = [ForwardPass(_run_model_and_towers, model, part, inputs)]

    def result(self) -> list[Check]:
        """Returns a passed check if the model's outputs are finite in float16.

        Otherwise it raises CheckFailed, which names the module that overflows first.
        """
        found = self.passes[0].result()
        if module := next((each.overflow for each in found.values() if each.overflow), None):
            raise overflow_error("The release", module, self._hint)
        largest = max(each.largest for each in found.values())
        detail = (
            f"transformers ran {' and '.join(found)} in float16; the largest value that a module "
            f"returned is {largest:,.0f}, of at most {LARGEST:,}"
        )
        return [passed(NAME, detail)]


def prepare(
    plan: Plan, pair: SourceAndRelease, opening: Sequence[int], *, streamed: bool
) -> Float16Check | None:
    """Loads the release in float16, and returns a check that its outputs stay finite there.

    Returns None unless the release, or the base of an unmerged adapter, is served in float16.
    `opening` has the token ids to put before the test input. With `streamed`, the weights stay on
    disk.
    """
    is_base_float16 = bool(pair.written.adapters) and loads_in_float16(plan.source.model)
    if not (is_base_float16 or loads_in_float16(pair.written.model)):
        return None
    model = instantiate(pair.written, streamed=streamed, in_float16=True)
    ids = (
        probe_token_ids(model, pair.text_ids, pair.source_vocab_size)
        if pair.source_vocab_size
        else None
    )
    part = probed_part(pair.source, pair.source_vocab_size)
    inputs = main_inputs(
        model.get_submodule(part),
        None if ids is None else _prepend_opening(model, pair.written, opening, ids),
    )
    return Float16Check(model, part, inputs, _MERGE_HINT if is_base_float16 else USE_BFLOAT16)


def _prepend_opening(
    model: Any, release: Adapted, opening: Sequence[int], ids: torch.Tensor
) -> torch.Tensor:
    """Puts the token ids of `opening` in front of `ids`, and returns a batch of one sequence.

    `opening` is cut short to fit the model's context, and loses any id for which `release` has no
    embedding row.
    """
    known = [index for index in opening if index < (vocab_size(release.model) or 0)]
    config = model.config.get_text_config(decoder=True)
    if positions := getattr(config, "max_position_embeddings", None):
        # RoBERTa and its kin spend their first two positions on padding.
        known = known[: max(positions - 2 - ids.shape[1], 0)]
    return torch.tensor([[*known, *ids[0].tolist()]])


def _run_model_and_towers(
    model: Any, part: str, inputs: Mapping[str, Any]
) -> dict[str, OverflowReport]:
    """Runs a model's `part` on `inputs`, and its encoders on noise, watching for overflow.

    Returns a report on each run, by the method's name, such as "forward" or "get_image_features".
    An encoder that rejects its input is left out.
    """
    reports = {"forward": run_watching_overflow(model.get_submodule(part), "forward", inputs)}
    for method, arguments in tower_inputs(model):
        try:
            reports[method] = run_watching_overflow(model, method, arguments)
        except Error:
            raise
        except Exception:  # Towers differ too widely for our inputs to suit them all.
            continue
    return reports
