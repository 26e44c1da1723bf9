"""Runs one step of a model or a script on trial, and leaves all as it was."""
