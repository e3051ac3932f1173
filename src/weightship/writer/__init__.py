"""Writes a plan out as a Hugging Face folder. This is the only place where weights move."""
