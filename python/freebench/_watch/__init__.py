"""`watch` and `check`: a session around a Python program."""
