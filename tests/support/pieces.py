"""A small SentencePiece model, as older tokenizers have in `tokenizer.model`."""

import io

import sentencepiece


def sentencepiece_model():
    """The file's bytes. It has 320 pieces."""
    proto = io.BytesIO()
    lines = [f"the quick brown fox {n} jumps over a lazy dog" for n in range(50)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=proto, vocab_size=320, model_type="bpe",
        byte_fallback=True, minloglevel=2,
    )  # fmt: skip
    return proto.getvalue()
