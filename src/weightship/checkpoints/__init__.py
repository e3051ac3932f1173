"""A checkpoint as lazy tensors, with every file beside it accounted for."""
