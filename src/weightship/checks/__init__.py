"""Runs the release and its source side by side. transformers and PEFT are the judges."""
