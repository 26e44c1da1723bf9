"""Keeps a trace of a run, for `freebench same`. docs/traces.md describes it."""
