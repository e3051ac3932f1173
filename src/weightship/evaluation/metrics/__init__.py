"""The scores that the gate can take of a model."""
