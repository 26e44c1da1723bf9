"""msprobe's names for calls, and its table of findings."""
