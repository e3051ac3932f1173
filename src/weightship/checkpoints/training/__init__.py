"""The training that a checkpoint belongs to: its order, its scores, and the pick among them."""
