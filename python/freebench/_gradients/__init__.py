"""The gradient monitor, and the comparison of two of its runs."""
