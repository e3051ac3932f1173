"""A model as a plan holds it, and what transformers says that it should look like."""
