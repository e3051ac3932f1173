"""Proves a release against its witness, the record of the model in the trainer's memory."""
