"""Callbacks for training frameworks. Each module needs its framework; freebench itself needs none."""
