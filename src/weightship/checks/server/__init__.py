"""`verify --server`: checks whether a running server answers like a release.

When a release is made, `recording` runs its models on a few built-in questions, and the
probabilities of their next tokens are stored in release.json (`release.answers`). Later, `check`
puts the same questions to a server through `client`, and reports `findings`. Start at `check`.

Only `recording` needs torch, so that a server can be checked from a machine without it.
"""
