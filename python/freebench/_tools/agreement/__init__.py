"""`same` and `isolated`: two computations that should agree."""

CHECKS = ("cache", "left_padding", "right_padding", "batch", "packing", "causality", "accumulation", "checkpointing")
