"""Runs a language model for its loss, its chance of stopping, its tool calls and sample answers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from weightship.chat_templates import TemplateOverLimit, render_chat
from weightship.datasets.conversations import Conversation
from weightship.datasets.messages import ASSISTANT, USER
from weightship.errors import CheckFailed, first_line
from weightship.metrics.batching import batch_by_length, context_length, with_progress
from weightship.metrics.loss.comparison import (
    BITS_PER_BYTE,
    CLOSED_BY_A_STOP,
    LOSS,
    LOST_BYTES,
    STOPPING,
    total_bits,
)
from weightship.metrics.loss.logits import logits_in_chunks
from weightship.metrics.loss.passages import (
    Passage,
    Rendering,
    ResponseSpan,
    count_lost_bytes,
    render_example,
    roles_and_texts,
)
from weightship.metrics.loss.stopping import (
    ResponseEnding,
    has_not_learnt_to_stop,
    stop_ids,
)
from weightship.metrics.metric import Examples, UnfitError
from weightship.metrics.tool_calls.scoring import CallScores, score_tool_calls
from weightship.model.model import Model
from weightship.model.vocabulary.tokenizer import load_tokenizer
from weightship.recipe.publishing import Evaluate
from weightship.release.evaluation import Direction
from weightship.release.scores import Score, Scorecard

PROMPTS = (
    "In one sentence, why is the sky blue?",
    "Suggest a name for a bakery by the sea.",
    "What is 17 times 6?",
)
ANSWER_TOKENS = 64
ANSWER_SECONDS = 15  # A streamed model is read anew for every token.


@dataclass
class Tally:
    """The sums that scoring adds up over one record.

    Attributes:
        nats: The summed loss of the scored tokens.
        tokens: How many tokens were scored. Zero if the model cannot take the record.
        size: How many bytes the scored text has.
        lost: How many of those bytes the tokenizer does not give back.
        responses: How many responses the record has, after each of which the model should stop.
        stops: The sum, over those responses, of the chance that `generate` stops there.
        closed: How many of the responses the template closes with a stop.
    """

    nats: float = 0.0
    tokens: int = 0
    size: int = 0
    lost: int = 0
    responses: int = 0
    stops: float = 0.0
    closed: int = 0

    def add(self, ending: ResponseEnding) -> None:
        """Adds one response to this record's sums, with the model's chance of stopping at its end.

        `ending` works that chance out, and must already have the logits that it needs.
        """
        self.responses += 1
        self.stops += ending.chance
        self.closed += ending.is_closed_by_a_stop


def score_language_model(
    module: Any, model: Model, examples: Examples[Conversation | str], settings: Evaluate
) -> Scorecard:
    """Measures a language model's loss on `examples`, and its chance of ending each response.

    Of a chat, only the responses are scored. Records that the model or its chat template cannot
    take are left out. The scorecard also has the shares of valid and of right tool calls, if the
    records call tools, and the model's answers to the sample prompts.

    Raises:
        UnfitError: The model or its chat template takes none of the records.
        CheckFailed: The loss is not finite.
    """
    tokenizer, length = load_tokenizer(model), context_length(module, settings.max_length)
    records = list(examples)
    hidden: tuple[int, ...] = ()
    if module.config.is_encoder_decoder:
        shown = restored = _score_encoder_decoder(module, tokenizer, records, length)
    else:
        shown, restored, hidden = _score_shown_and_restored(module, tokenizer, records, length)
    refused = sum(not tally.tokens for tally in shown)
    if refused == len(records):
        raise UnfitError(
            f"{model.label} or its chat template takes no record of {examples.file.label}."
        )
    if not math.isfinite(nats := sum(tally.nats for tally in (*shown, *restored))):
        raise CheckFailed(f"The loss of {model.label} is {nats}.")
    figures = _scores_from_tallies(shown)
    # A model that continues plain prompts, as for code completion, may be cut off by its client.
    must_stop = STOPPING in figures and _is_mostly_chats(records, tokenizer)
    has_no_end = must_stop and has_not_learnt_to_stop(figures[STOPPING].value, figures[LOSS].value)
    calls = CallScores()
    if not module.config.is_encoder_decoder:
        calls = score_tool_calls(module, tokenizer, records, length)
    notes = {
        f"The model or its template cannot take {refused:,} records.": refused,
        f"Its template leaves out text in {sum(map(bool, hidden)):,} records.": hidden,
    }
    return Scorecard(
        scores={name: figures.pop(name) for name in (LOSS, BITS_PER_BYTE)} | calls.scores,
        details=figures | calls.details,
        hidden=hidden,
        never_stops=has_no_end,
        restored=_scores_from_tallies(restored) if hidden else {},
        answers={
            prompt: _generate_answer(module, tokenizer, prompt)
            for prompt in (PROMPTS if settings.prompts is None else settings.prompts)
        },
        notes=(*(note for note, applies in notes.items() if applies), *calls.notes),
    )


def _score_shown_and_restored(
    module: Any, tokenizer: Any, records: list[Any], length: int
) -> tuple[list[Tally], list[Tally], tuple[int, ...]]:
    """Scores a decoder-only model on each record, and again if the chat template drops some text.

    A template may leave out part of a response, such as its reasoning; the second scoring has that
    put back. Returns each record's sums as the template shows it, its sums with the text put back
    (the same if none was left out), and its checksum of what was left out. There are no checksums
    if no record lost text.
    """
    renderings = [render_example(each, tokenizer) for each in with_progress(records, len(records))]
    shown = _score_decoder_only(module, tokenizer, renderings, length)
    hiding = {number: each.restored for number, each in enumerate(renderings) if each.restored}
    again = iter(_score_decoder_only(module, tokenizer, list(hiding.values()), length))
    restored = [next(again) if number in hiding else tally for number, tally in enumerate(shown)]
    return shown, restored, tuple(each.hidden for each in renderings) if hiding else ()


def _is_mostly_chats(records: list[Any], tokenizer: Any) -> bool:
    """Tells whether the tokenizer has a chat template, and over half of `records` are chats."""
    chats = sum(not (isinstance(each, str) or each.is_plain) for each in records)
    return bool(tokenizer.chat_template) and 2 * chats > len(records)


def _scores_from_tallies(tallies: list[Tally]) -> dict[str, Score]:
    """Turns each record's sums into named scores: loss, bits per byte, lost bytes and stopping.

    Lost bytes are those that the tokenizer does not give back. A record with no scored token gets a
    count of zero in every score. The two scores on stopping at the end of a response are there only
    if some record has a response.
    """

    def ratio(better: Direction, totals: Iterable[float], counts: Iterable[int]) -> Score:
        """Returns a score whose value is the sum of the records' totals over that of counts."""
        return Score(better=better, totals=tuple(totals), counts=tuple(counts))

    tallies = [tally if tally.tokens else Tally() for tally in tallies]
    # A response with no text still has the token that ends it.
    sizes = [max(tally.size, 1) if tally.tokens else 0 for tally in tallies]
    figures = {
        LOSS: ratio("lower", (t.nats for t in tallies), (t.tokens for t in tallies)),
        BITS_PER_BYTE: ratio("lower", (total_bits(t.nats, t.lost) for t in tallies), sizes),
        LOST_BYTES: ratio("lower", (t.lost for t in tallies), sizes),
    }
    if any(responses := [tally.responses for tally in tallies]):
        figures[STOPPING] = ratio("higher", (t.stops for t in tallies), responses)
        figures[CLOSED_BY_A_STOP] = ratio("higher", (t.closed for t in tallies), responses)
    return figures


@dataclass(frozen=True)
class _Window:
    """The part of a passage that fits in one forward pass, and where its results go.

    Attributes:
        wanted: The window's tokens. Its `is_scored` marks each token whose logits are needed, for
            the loss or for an ending.
        passage: The whole passage. Its `is_scored` marks the tokens that count towards the loss.
        endings: The ending that needs the logits at each position of the passage.
        tally: The sums of the record that the passage belongs to.
    """

    wanted: Passage
    passage: Passage
    endings: dict[int, ResponseEnding]
    tally: Tally


def _score_decoder_only(
    module: Any, tokenizer: Any, renderings: list[Rendering], length: int
) -> list[Tally]:
    """Runs a decoder-only model on tokenized records, and returns a `Tally` for each.

    A tally sums the record's loss, and its chances of stopping where a response ends.

    Long sequences are cut into overlapping windows of at most `length` tokens, which are batched
    across records.
    """
    tallies = [Tally(size=each.size, lost=each.lost) for each in renderings]
    windows: list[_Window] = []
    ends: list[tuple[Tally, ResponseEnding]] = []
    for rendering, tally in zip(renderings, tallies, strict=True):
        for passage in rendering.passages:
            endings = [
                ResponseEnding(module, tokenizer, passage.ids, each) for each in passage.responses
            ]
            ends += [(tally, ending) for ending in endings]
            by_position = {position: ending for ending in endings for position in ending.positions}
            # One more token, no matter which, gives the logits after the passage's last one.
            scored = Passage([*passage.ids, *passage.ids[-1:]], [*passage.is_scored, False])
            wanted = [is_scored or n in by_position for n, is_scored in enumerate(scored.is_scored)]
            windows += [
                _Window(window, scored, by_position, tally)
                for window in Passage(scored.ids, wanted).windows(length)
            ]
    for batch in batch_by_length([len(window.wanted.ids) for window in windows]):
        _score_batch(module, [windows[n] for n in batch])
    for tally, ending in ends:
        tally.add(ending)
    return tallies


def _score_batch(module: Any, windows: list[_Window]) -> None:
    """Runs the model on a batch of token windows, and adds each one's loss to its record's sums.

    The logits at the end of a response also go to that response's `ResponseEnding`, which works out
    the chance of stopping.
    """
    sequences = [window.wanted.ids for window in windows]
    predicts_wanted = [window.wanted.is_scored[1:] for window in windows]
    for positions, logits in logits_in_chunks(module, sequences, predicts_wanted):
        targets = [sequences[row][column + 1] for row, column in positions]
        losses = functional.cross_entropy(
            logits, torch.tensor(targets, device=logits.device), reduction="none"
        )
        for n, ((row, column), nats) in enumerate(zip(positions, losses.tolist(), strict=True)):
            window = windows[row]
            position = window.wanted.offset + column + 1
            if window.passage.is_scored[position]:
                window.tally.nats += nats
                window.tally.tokens += 1
            if ending := window.endings.get(position):
                ending.add_logits(position, logits[n])


def _score_encoder_decoder(
    module: Any, tokenizer: Any, records: list[Any], length: int
) -> list[Tally]:
    """Runs an encoder-decoder model on each record, and returns a `Tally` for each.

    A tally has the record's summed loss, and its chance of stopping where the response ends.

    Only the last response is scored, with what came before it, cut to `length` tokens, as the
    encoder's input. A record gets an all-zero `Tally` if it has no such response, or if that has
    more than `length` tokens.
    """
    tallies = []
    for record in with_progress(records, len(records)):
        turns = [] if isinstance(record, str) else roles_and_texts(record)
        last = max((n for n, (role, _) in enumerate(turns) if role == ASSISTANT), default=0)
        labels = tokenizer(text_target=turns[last][1])["input_ids"] if last else []
        if not 0 < len(labels) <= length:
            tallies.append(Tally())
            continue
        source = "\n".join(text for _, text in turns[:last])
        given = tokenizer(source, truncation=True, max_length=length, return_tensors="pt")
        output = module(
            input_ids=given["input_ids"].to(module.device),
            labels=torch.tensor([labels], device=module.device),
        )
        text = turns[last][1]
        lost = count_lost_bytes(text, text, labels, tokenizer)
        tally = Tally(float(output.loss) * len(labels), len(labels), len(text.encode()), lost)
        if labels[-1] == tokenizer.eos_token_id:
            # Any id can stand for the decoder's start token: rules count it, but never read it.
            ids, response = (
                [labels[-1], *labels],
                ResponseSpan(text, 1, len(labels), len(labels) + 1),
            )
            ending = ResponseEnding(
                module, tokenizer, ids, response, given["input_ids"][0].tolist()
            )
            ending.add_logits(len(labels), output.logits[0, -1])
            tally.add(ending)
        else:  # This tokenizer adds no EOS, so training showed the model no end of a response.
            tally.responses = 1
        tallies.append(tally)
    return tallies


def _generate_answer(module: Any, tokenizer: Any, prompt: str) -> str:
    """Returns the model's greedy answer to a sample prompt, ending in "…" if it was cut off.

    The answer is limited to `ANSWER_TOKENS` and `ANSWER_SECONDS`. If generating fails, it returns
    "[No answer: ...]" with the reason. But a chat template that exceeds weightship's limits on
    rendering raises TemplateOverLimit.
    """
    try:
        if tokenizer.chat_template:
            turn = [{"role": USER, "content": prompt}]
            text = render_chat(tokenizer, turn, add_generation_prompt=True)
            given = tokenizer(text, add_special_tokens=False)
        else:
            given = tokenizer(prompt)
        ids = torch.tensor([given["input_ids"]], device=module.device)
        output = module.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            num_beams=1,
            max_new_tokens=ANSWER_TOKENS,
            max_time=ANSWER_SECONDS,
            tokenizer=tokenizer,  # For stop strings.
        )[0].tolist()
    except TemplateOverLimit:
        raise
    except Exception as error:  # Samples are for reading, and decide nothing.
        return f"[No answer: {first_line(error)}]"
    new = output if module.config.is_encoder_decoder else output[ids.shape[1] :]
    has_ended = new[-1] in stop_ids(module)
    return tokenizer.decode(new, skip_special_tokens=True).strip() + ("" if has_ended else " …")
