"""A report as Python objects, on the terminal and as a page."""
