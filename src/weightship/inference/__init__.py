"""Runs the models that checks and the gate compare, with weights that can stay on disk."""
