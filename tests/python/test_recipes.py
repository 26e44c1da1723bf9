"""The commands in docs/recipes.md print what it says, but for their numbers."""

import re
import shlex
from pathlib import Path

import pytest
from helpers import ROOT, command, python

RECIPES = dict(re.findall(r"## (.*)\n((?:(?!## ).*\n)*)", (ROOT / "docs/recipes.md").read_text()))


def without_numbers(text):
    return re.sub(r"\d[\d.]*(e[-+]\d+)?", "N", text)


@pytest.mark.parametrize("recipe", [title for title, text in RECIPES.items() if "\n$ " in text])
def test_the_output_is_real(recipe):
    Path("examples").mkdir()
    for file in (ROOT / "examples").glob("*.py"):
        Path("examples", file.name).write_bytes(file.read_bytes())
    for program, arguments, shown in re.findall(r"\$ (freebench|python) (.*)\n((?:[^$`].*\n)*)", RECIPES[recipe]):
        result = (command if program == "freebench" else python)(*shlex.split(arguments))
        printed = without_numbers(result.stdout + result.stderr).splitlines()
        assert [line for line in without_numbers(shown).splitlines() if line not in [*printed, "..."]] == []
