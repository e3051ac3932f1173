"""extend-vocab: plans new tokens into the tokenizer and the embeddings."""

from weightship.steps.extend_vocab import extend_vocab
from weightship.tasks.step_task import step_task

TASK = step_task(extend_vocab, "extend-vocab")
