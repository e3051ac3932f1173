"""Checks a release against its witness: a record of the model that was in the trainer's memory.

The other checks compare the release with the checkpoint's files, so they cannot see what went wrong
before the save. The witness was recorded in the training process (`client.witness`), and so is
independent of those files.

Start at `check`, which gives the verdict. It draws on:

- `weights_and_outputs`, which puts one running model through `weights` (sampled elements),
  `sketches` (sums over every row) and `outputs` (the recorded probes);
- `settings`, for the config and the generation config;
- `preprocessing`, for the tokenizer, the chat templates and the processor.

Each of those reports in the terms of `findings`.
"""
