"""FORWARD: checkpoints/base.py and checkpoints/files/copies.py still import these names."""

from weightship.tensors.compare import differing_samples, same_samples

differing, is_same = differing_samples, same_samples  # FORWARD
