"""Loads a saved CTC model, both as transformers runs it and as two modules for padded input."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from weightship.errors import InputError, first_line, listed
from weightship.targets.coreml.conversion import parakeet, wav2vec2
from weightship.targets.coreml.ctc import vocabulary_mismatch


@dataclass(frozen=True)
class SpeechModel:
    """A CTC model with its processor, and the two modules that are converted to Core ML.

    Attributes:
        model: The model in transformers, in float32.
        feature_extractor: Its feature extractor in transformers.
        tokenizer: Its tokenizer.
        preprocessor: Maps padded audio and its length to features and their length.
        encoder: Maps those to logits and their length.
        min_samples: The number of samples in the shortest audio that fills one frame.
        tokens: The token of each class, by id. The blank may have none.
    """

    model: Any
    feature_extractor: Any
    tokenizer: Any
    preprocessor: torch.nn.Module
    encoder: torch.nn.Module
    min_samples: int
    tokens: dict[int, str]

    @property
    def sample_rate(self) -> int:
        """The number of audio samples per second that the model expects."""
        return self.feature_extractor.sampling_rate

    @property
    def blank_id(self) -> int:
        """The id of the CTC blank, which transformers stores as `pad_token_id`."""
        return self.model.config.pad_token_id

    def reference(self, audio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Runs unpadded `audio` in transformers, and returns its features and its logits.

        For Parakeet, the last frame, which its feature extractor masks, is cut off.
        """
        inputs = self.feature_extractor(audio, sampling_rate=self.sample_rate, return_tensors="pt")
        with torch.no_grad():
            logits = self.model(**inputs).logits[0]
        features = inputs[self.model.main_input_name][0]
        if self.model.config.model_type == "parakeet_ctc":  # It masks its last frame.
            length = inputs["attention_mask"].sum()
            features = features[:length]
            logits = logits[: self.model._get_subsampling_output_length(length)]
        return features.numpy(), logits.numpy()


def load_speech_model(folder: Path) -> SpeechModel:
    """Loads the CTC model, feature extractor and tokenizer that are saved in a folder.

    The result also holds the two torch modules that are traced for Core ML. Raises InputError if a
    part cannot be loaded, a weight is missing, or the parts do not fit each other.
    """
    extractor = _load_part(
        "feature extractor", transformers.AutoFeatureExtractor.from_pretrained, folder
    )
    tokenizer = _load_part("tokenizer", transformers.AutoTokenizer.from_pretrained, folder)
    model, loading = _load_part(
        "CTC model",
        transformers.AutoModelForCTC.from_pretrained,
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    # masked_spec_embed serves training only, and many checkpoints lack it.
    if missing := sorted(k for k in loading["missing_keys"] if "masked_spec_embed" not in k):
        raise InputError(f"The model cannot be converted without these weights:{listed(missing)}")
    model.eval().requires_grad_(False)
    family = parakeet if model.config.model_type == "parakeet_ctc" else wav2vec2
    if type(extractor).__name__ != family.FEATURE_EXTRACTOR:
        raise InputError(
            f"coreml.convert needs a {family.FEATURE_EXTRACTOR} for {type(model).__name__}, and "
            f"preprocessor_config.json names {type(extractor).__name__}."
        )
    return SpeechModel(
        model,
        extractor,
        tokenizer,
        family.Preprocessor(extractor).eval(),
        family.Encoder(model).eval(),
        family.min_samples(model.config, extractor),
        _class_tokens(tokenizer, model.config),
    )


def _load_part(what: str, loader: Callable[..., Any], folder: Path, **options: Any) -> Any:
    """Calls `loader`, a `from_pretrained`, on the local `folder`, and returns what it loads.

    A failure becomes an InputError that names the part by `what`, such as "tokenizer". Custom code
    that comes with the model is never run.
    """
    try:
        return loader(folder, local_files_only=True, trust_remote_code=False, **options)
    except Exception as error:  # transformers has no error type of its own.
        raise InputError(
            f"coreml.convert cannot load the model's {what}: {first_line(error)}\n"
            "Save the processor beside the checkpoint or its base."
        ) from error


def _class_tokens(tokenizer: Any, config: Any) -> dict[int, str]:
    """Returns the token for each output class of a CTC model, by id; the blank may have none.

    Raises InputError if `config` has no `pad_token_id`, which is the blank's id, or if the
    tokenizer's ids do not match the `config.vocab_size` classes.
    """
    if not isinstance(config.pad_token_id, int):
        raise InputError("config.json has no pad_token_id.\nSet it to the id of the CTC blank.")
    # Tokenizers often list <s> and </s> after the last class; the model never emits them.
    special = set(tokenizer.all_special_ids)
    ids = {i for i in tokenizer.get_vocab().values() if i < config.vocab_size or i not in special}
    if fault := vocabulary_mismatch(ids, config.vocab_size, config.pad_token_id):
        raise InputError(
            f"The tokenizer's vocabulary does not fit the CTC head: {fault}.\n"
            "Use the tokenizer that the model was trained with."
        )
    return {i: tokenizer.convert_ids_to_tokens(i) for i in sorted(ids)}
