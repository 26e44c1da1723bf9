"""`same` and `isolated`: two computations that should agree."""
