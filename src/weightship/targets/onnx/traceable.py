"""Wraps a model that answers in one pass, so that it takes and returns tensors by name.

The inputs are those that its tokenizer or processor gives. The module imports torch.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any
from unittest import mock

import numpy as np
import torch

from weightship.inference.clients import Runnable, has_processor
from weightship.model.architecture import attention_window
from weightship.model.model import SCORE_OFFSET
from weightship.model.vocabulary.tokenizer import has_tokenizer
from weightship.model_tasks import feature_extraction, text_ranking
from weightship.model_tasks.examples import TEXTS
from weightship.model_tasks.task import AnyTask
from weightship.targets.onnx.preprocessors import (
    Batch,
    length_limit,
    load_preprocessor,
    sample_batches,
)

Tensors = dict[str, torch.Tensor]

PROMPT_LENGTH = "prompt_length"

_OUTPUTS = ("logits", "start_logits", "end_logits")
# The batch size, and the length in tokens or frames.
_SHAPES = ((2, 16), (3, 29), (1, 7), (4, 50))
_LONGEST_WINDOW_PROBED = 1024
_SAMPLES_PER_FRAME = {"input_values": 320, "input_features": 8}
_POSITION_TABLES = ("position_embeddings", "position_embedding", "embed_positions", "wpe")


def traceable(runnable: Runnable, task: AnyTask | None) -> "Traceable":
    """Loads a model in float32 as the users of its task do, and wraps it."""
    if task is feature_extraction.TASK:
        return Embedder(runnable, runnable.load_embedder())
    if task is text_ranking.TASK:
        return Reranker(runnable, runnable.load_reranker())
    module = runnable.load_module()
    main, model = module.main_input_name, runnable.model
    is_prepared = has_tokenizer(model) if main == "input_ids" else has_processor(model)
    preprocessor = None
    if is_prepared:
        with suppress(ImportError, OSError, ValueError):  # The config then gives the inputs.
            preprocessor = load_preprocessor(runnable.folder, main, model.trust_remote_code)
    return Traceable(runnable, module, preprocessor)


class Traceable(torch.nn.Module):
    """A transformers model, which gives its logits or else its last hidden state.

    Attributes:
        preprocessor: Its tokenizer, image processor or feature extractor, if it has one. A
            tokenizer is set to pad, and to cut no later than the model's last position.
        limit: The most tokens of a text that the model reads, if there is such a limit.
    """

    def __init__(self, runnable: Runnable, module: Any, preprocessor: Any) -> None:
        """Wraps the transformers model `module`, which `runnable` has loaded."""
        super().__init__()
        self.module, self.preprocessor = module.eval(), preprocessor
        self.main_input, self.config = module.main_input_name, module.config.get_text_config()
        self.config.use_cache = False
        self.window = attention_window(runnable.model)
        self.offset = runnable.model.json().get(SCORE_OFFSET, 0)
        self.scores_last_token = hasattr(module, "score") and "Sequence" in type(module).__name__
        self.limit = None
        if self.main_input == "input_ids" and preprocessor is not None:
            self._fit_tokenizer(preprocessor)
            self.limit = length_limit(preprocessor)

    def forward(self, inputs: Tensors) -> Tensors:
        """Runs the model, and returns the graph's outputs by name."""
        accepted = inspect.signature(self.module.forward).parameters
        inputs = {name: value for name, value in inputs.items() if name in accepted}
        if self.scores_last_token:
            return {"logits": self._score_last_token(inputs) + self.offset}
        found = self.module(**inputs)
        names = [name for name in _OUTPUTS if name in found] or ["last_hidden_state"]
        return {name: found[name] for name in names}

    def run(self, batch: Batch) -> Batch:
        """Runs the model on NumPy arrays."""
        with torch.no_grad():
            found = self({name: torch.from_numpy(array) for name, array in batch.items()})
        return {name: tensor.numpy(force=True) for name, tensor in found.items()}

    def batches(self) -> list[Batch]:
        """Returns seeded, padded batches of several shapes. Only the first is traced.

        Pictures and sounds come from the model's processor, unless it has none or rejects them.
        """
        if self.main_input == "input_ids":
            shapes = list(_SHAPES)
            if self.window and self.window <= _LONGEST_WINDOW_PROBED:
                shapes.append((1, self.window + 9))
            limits = [self.limit] if self.limit else list(self._positions())
            return [self._text(rows, min([length, *limits])) for rows, length in shapes]
        if self.preprocessor is not None:
            try:
                batches = sample_batches(self.preprocessor, self.main_input)
                self.run(batches[0])
            except (ValueError, RuntimeError):
                self.preprocessor = None
            else:
                return batches
        return [self._noise(*shape) for shape in _SHAPES]

    def _fit_tokenizer(self, tokenizer: Any) -> None:
        """Sets the tokenizer to pad without changing an answer, and to cut where positions end."""
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        if self.scores_last_token:  # Padding on the left would shift absolute positions.
            tokenizer.padding_side = "right"
        tokenizer.model_max_length = min([tokenizer.model_max_length, *self._positions()])

    def _positions(self) -> Iterator[int]:
        """Yields how many tokens each of the model's tables of positions has a row for."""
        most = getattr(self.config, "max_position_embeddings", None)
        for name, table in self.module.named_modules():
            is_table = name.rpartition(".")[2] in _POSITION_TABLES
            if most and is_table and getattr(table, "num_embeddings", 0) >= most:
                # RoBERTa's positions start after the row of its padding.
                yield min(most, table.num_embeddings - 1 - _or(table.padding_idx, -1))

    def _score_last_token(self, inputs: Tensors) -> torch.Tensor:
        """Returns what a decoder's head gives for the last token of each row.

        transformers finds that token by the config's padding id alone. So it takes no batch if
        there is none, and scores padding if the tokenizer has another.
        """
        ids = inputs["input_ids"]
        counts = inputs.get("attention_mask", 1) * (ids != _or(self.config.pad_token_id, -1))
        last = (torch.arange(ids.shape[1]) * counts).argmax(dim=1)
        scores = self.module.score(self.module.base_model(**inputs)[0])
        return scores.gather(1, last[:, None, None].expand(-1, 1, scores.shape[-1]))[:, 0]

    def _text(self, rows: int, length: int) -> Batch:
        """Returns random token ids, with more padding in each later row."""
        tokenizer, mask = self.preprocessor, _mask(rows, length)
        ids = np.random.default_rng(length).integers(4, self.config.vocab_size, (rows, length))
        has_types = getattr(self.config, "type_vocab_size", 0) > 1
        padding = getattr(self.config if tokenizer is None else tokenizer, "pad_token_id", None)
        known = {
            "input_ids": np.where(mask, ids, padding or 0),
            "attention_mask": mask,
            "token_type_ids": (np.arange(length) > length // 2) * mask * has_types,
        }
        if tokenizer is None:
            return self._accepted(known, token_type_ids=has_types)
        step = -1 if tokenizer.padding_side == "left" else 1
        given = tokenizer(TEXTS[0])
        return {name: array[:, ::step].copy() for name, array in known.items() if name in given}

    def _noise(self, rows: int, length: int) -> Batch:
        """Returns random pictures or padded sound, in the sizes that the config gives."""
        draw, config = np.random.default_rng(length).standard_normal, self.config
        if self.main_input == "pixel_values":
            size = np.broadcast_to(getattr(config, "image_size", 224), 2)
            shape = (rows, getattr(config, "num_channels", 3), *size)
            return {"pixel_values": draw(shape, np.float32)}
        mask = _mask(rows, length * _SAMPLES_PER_FRAME[self.main_input])
        if self.main_input == "input_values":
            sound = draw(mask.shape) * mask
        else:
            encoder = getattr(config, "encoder_config", config)
            width = getattr(encoder, "num_mel_bins", None) or config.feature_projection_input_dim
            sound = draw((*mask.shape, width)) * mask[..., None]
        # The first wav2vec2 models were trained on zeros as padding, and do worse with a mask.
        has_mask = getattr(config, "feat_extract_norm", None) != "group"
        known = {self.main_input: sound.astype(np.float32), "attention_mask": mask}
        return self._accepted(known, attention_mask=has_mask)

    def _accepted(self, batch: Batch, **is_wanted: bool) -> Batch:
        """Returns the arrays that the model's `forward` names, less those that are not wanted."""
        accepted = inspect.signature(self.module.forward).parameters
        return {k: array for k, array in batch.items() if k in accepted and is_wanted.get(k, True)}


class SentenceModel(Traceable):
    """A model of sentence-transformers, with all of its modules.

    Attributes:
        chat_format: The form of a message's content, if texts go through the chat template.
    """

    def __init__(self, runnable: Runnable, whole: Any) -> None:
        """Wraps `whole`, a `SentenceTransformer` or a `CrossEncoder` that `runnable` has loaded."""
        first, tokenizer = whole[0], whole[0].tokenizer
        text = first.processing_kwargs.get("text", {})
        tokenizer.model_max_length = text.get("max_length") or tokenizer.model_max_length
        tokenizer.padding_side = text.get("padding_side") or tokenizer.padding_side
        super().__init__(runnable, whole.transformers_model, tokenizer)
        self.whole = whole.eval()
        is_chat = "message" in first.modality_config
        self.chat_format = first.input_formatter.message_format if is_chat else None
        self.settings = {
            name: value
            for name, value in self.preprocess(TEXTS[0]).items()
            if not isinstance(value, torch.Tensor)
        }

    def preprocess(self, text: str) -> dict[str, Any]:
        """Returns the features that the library makes of one text, after the default prompt."""
        prompt = self.whole.prompts.get(self.whole.default_prompt_name)
        example = (TEXTS[0], text) if isinstance(self, Reranker) else text
        return self.whole.preprocess([example], prompt=prompt)

    def template_ending(self) -> list[int]:
        """Returns the ids that the chat template puts after the last text."""
        one, other = (self.preprocess(text)["input_ids"][0].tolist() for text in ("0", "1 2 3 4"))
        pairs = enumerate(zip(reversed(one), reversed(other), strict=False))
        return one[len(one) - next((n for n, (a, b) in pairs if a != b), 0) :]


class Embedder(SentenceModel):
    """A `SentenceTransformer`, which gives its token and sentence embeddings."""

    @property
    def promptless_poolings(self) -> list[Any]:
        """The pooling modules that leave out a prompt's tokens, as they never do in a chat."""
        poolings = [each for each in self.whole if not getattr(each, "include_prompt", True)]
        return [] if self.chat_format else poolings

    def forward(self, inputs: Tensors) -> Tensors:
        """Runs every module, and returns the graph's outputs by name."""

        def without_prompt(mask: torch.Tensor, _: int) -> torch.Tensor:
            """Masks the prompt's tokens. The library's own way would be traced for one length."""
            return mask * (mask.cumsum(dim=1) > inputs[PROMPT_LENGTH])

        with ExitStack() as stack:
            for each in self.promptless_poolings:
                stack.enter_context(
                    mock.patch.object(each, "_exclude_prompt_from_mask", without_prompt)
                )
            found = self.whole({**inputs, **self.settings, PROMPT_LENGTH: 1})
        pooled = {"sentence_embedding": found["sentence_embedding"][:, : self.whole.truncate_dim]}
        if "token_embeddings" not in found:  # CLIP pools by itself.
            return pooled
        return {"last_hidden_state": found["token_embeddings"], **pooled}

    def batches(self) -> list[Batch]:
        """Returns padded batches of token ids, with a prompt's length if the pooling takes one."""
        batches = super().batches()
        if not self.promptless_poolings:
            return batches
        return [batch | {PROMPT_LENGTH: np.array([n], np.int64)} for n, batch in enumerate(batches)]


class Reranker(SentenceModel):
    """A `CrossEncoder`, which gives its logits, and as scores the same after its activation."""

    def forward(self, inputs: Tensors) -> Tensors:
        """Runs every module, and returns the graph's outputs by name."""
        if self.scores_last_token and len(self.whole) == 1:
            logits = self._score_last_token(inputs)
        else:
            logits = self.whole({**inputs, **self.settings})["scores"]
        return {"logits": logits, "scores": self.whole.activation_fn(logits).squeeze(-1)}


def _mask(rows: int, length: int) -> np.ndarray:
    """Returns an attention mask in which each row is shorter than the one before."""
    ends = length - np.arange(rows) * (length // 7)
    return (np.arange(length) < ends[:, None]).astype(np.int64)


def _or(value: int | None, default: int) -> int:
    """Returns `value`, which may be 0, or `default` if it is None."""
    return default if value is None else value
