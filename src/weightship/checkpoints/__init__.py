"""A checkpoint as a whole: its weights, the files beside them, and the base that it names."""
