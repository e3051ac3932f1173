"""Edits a planned release so that other readers than transformers 5 see the same model."""
