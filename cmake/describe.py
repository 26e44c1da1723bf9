"""Writes freebench/_build.py: what `--help` and `--version` say, so that they need not load torch and the engine.

Usage: describe.py FOLDER_OF_THE_BINDING VERSION FILE
"""

import importlib
import sys
from pathlib import Path

folder, version, file = sys.argv[1:]
sys.path.insert(0, folder)
importlib.import_module("torch")
native = importlib.import_module("_native")
Path(file).write_text(f"VERSION = {version!r}\nOPTIONS = {native.option_help()!r}\nFORMATS = {native.recipes()!r}\n")
