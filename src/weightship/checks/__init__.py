"""Proves that a release behaves like its source. transformers and PEFT are the judges.

Start with `comparison`, which lists the checks of the model. `behaviour` adds the tokenizer and the
recorded answers, and `while_writing` runs all of that beside the writer.
"""
