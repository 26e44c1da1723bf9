"""Tries a function or a model on inputs that a later batch might bring."""
