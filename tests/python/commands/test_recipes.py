"""The examples in the README, the recipes and the tutorial run, and print what those say, but for their numbers."""

import re
import shlex
import shutil
from pathlib import Path

import freebench
import pytest
import torch
import transformers
from helpers import ROOT, command, python

pytestmark = pytest.mark.release

README = (ROOT / "README.md").read_text()
RECIPES = dict(re.findall(r"## (.*)\n((?:(?!## ).*\n)*)", (ROOT / "docs/recipes.md").read_text())) | {"README": README}


@pytest.fixture(autouse=True)
def _examples(_seeded_in_own_folder):
    shutil.copytree(ROOT / "examples", "examples")


def save_small_model():
    """A folder of that name comes before the hub."""
    small = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=96, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(small).save_pretrained("distilbert/distilgpt2")


def run(line):
    program, *words = shlex.split(line)
    if program == "freebench":
        return command(*words)
    return python(*words) if program == "python" else python("-m", program, *words)


def without_numbers(text):
    return re.sub(r"\d[\d.]*(e[-+]\d+\.?)?", "N", text)


def lines_missing(shown, printed):
    """Three dots stand for any text."""
    patterns = {each: ".*".join(map(re.escape, each.split("..."))) for each in without_numbers(shown).splitlines()}
    return [each for each, pattern in patterns.items() if not re.search(f"^{pattern}$", without_numbers(printed), re.M)]


def test_the_tutorial_prints_what_it_shows(capsys):
    """With the real tokenizer, and a narrow model of the same depth."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    small = transformers.GPT2Config(n_layer=6, n_embd=16, n_head=2, initializer_range=0.1)
    for each in (tokenizer, transformers.GPT2LMHeadModel(small)):
        each.save_pretrained("distilbert/distilgpt2")
    names = {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
        if language == "python":
            exec(block, names)
        else:
            assert lines_missing(block, capsys.readouterr().err) == []


@pytest.mark.parametrize("recipe", [title for title, text in RECIPES.items() if "\n$ " in text])
def test_the_output_is_real(recipe):
    if "sampler" in recipe:
        save_small_model()
    for line, shown in re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", RECIPES[recipe], re.MULTILINE):
        result = run(line)
        assert lines_missing(shown, result.stdout + result.stderr) == []


@pytest.mark.parametrize("line", re.findall(r"\? \| `(.*)` \|", README))
def test_each_question_is_answered(line):
    if "distilbert" in line:
        save_small_model()
    Path("test_it.py").write_text("import torch\ndef test_it():\n    assert torch.ones(2).sum() == 2")
    result = run(line)
    assert (result.returncode, "freebench: " in result.stdout + result.stderr) == (0, True)


def test_the_readmes_python_runs(capsys):
    model = torch.nn.Linear(2, 1).half()

    def train():
        model(torch.full([2], 900.0).half().square()).sum().backward()

    exec(
        re.search(r"```python\n(.*?)```", README, re.DOTALL)[1],
        {"freebench": freebench, "model": model, "train": train},
    )
    assert f"overflow {__file__}" in capsys.readouterr().out


def test_ci_runs_the_readmes_make_targets():
    """Its `pip install` is the wheel's build, which tests/wheel tries."""
    targets = set(re.findall(r"^make \w+", README, re.MULTILINE))
    assert targets
    assert targets <= set((ROOT / ".ci/run").read_text().splitlines())
