"""Lists what programs may be written against. `python surface.py INCLUDE_FOLDER` prints it as JSON."""

import ast
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import freebench
from freebench._cli import main

MODULES = ["", ".compat", ".testing", ".integrations.lightning", ".integrations.transformers"]


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        str(each.replace(annotation=each.empty)) + " (keyword)" * (each.kind == each.KEYWORD_ONLY)
        for each in parameters
    ]


def is_ours(value):
    return str(getattr(getattr(value, "fget", value), "__module__", "")).startswith("freebench")


def python_names():
    names = {}
    for module in (importlib.import_module("freebench" + name) for name in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_plain = not callable(value) or name in ("Run", "FreebenchWarning")  # users make neither
            names[path] = [] if is_plain else parameters_of(value)
            for key, member in inspect.getmembers(value, is_ours) if inspect.isclass(value) else ():
                if not key.startswith("_"):
                    names[f"{path}.{key}"] = parameters_of(member) if callable(member) else []
            for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
                if not field.name.startswith("_"):
                    names[f"{path}.{field.name}"] = []
    return names | {name: [] for name in mindspore_names()}


def mindspore_names():
    """From the source, since MindSpore is optional."""
    tree = ast.parse(Path(freebench.__file__).with_name("mindspore.py").read_text())
    listed = next(each for each in tree.body if ast.unparse(each).startswith("__all__"))
    return [f"freebench.mindspore.{name}" for name in ast.literal_eval(listed.value)]


def flags():
    def help_of(*command):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([*command, "--help"])
        return text.getvalue()

    listed = re.findall(r"^    (\w+)(?: \(([\w, ]+)\))?", help_of(), re.MULTILINE)
    helps = {name: help_of(name) for each in listed for name in re.findall(r"\w+", " ".join(each))}
    found = {name: re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", text, re.MULTILINE) for name, text in helps.items()}
    plugin = subprocess.run([sys.executable, "-m", "pytest", "--help"], capture_output=True, text=True, check=True)
    found["pytest"] = re.findall(r"^  (--freebench[\w-]*)", plugin.stdout, re.MULTILINE)
    return {name: sorted(set(each)) for name, each in found.items()}


def cpp_declarations(folder):
    """By the class that holds them, in order."""
    text = re.sub(r"//.*|#.*", "", "".join(file.read_text() for file in sorted(Path(folder).glob("*.h"))))
    text = re.sub(r"private:[^}]*", "", text).replace("public:", "")
    scopes, found, pending, depth = [], {}, "", 0
    for token in re.findall(r"[{};]|[^{};]+", text):
        words = " ".join(pending.split())
        if token == "{" and re.match(r"(namespace|struct|class|enum) ", words):
            scopes.append(words)
        elif depth == 0 and token in "};":
            items = words.split(",") if scopes and scopes[-1].startswith("enum") else [words]
            for item in filter(None, map(str.strip, items)):
                found.setdefault(scopes[-1], []).append(item)
            scopes = scopes[:-1] if token == "}" else scopes
        else:
            depth += (token == "{") - (token == "}")
            pending += token
            if not (token == "}" and depth == 0 and (body := re.fullmatch(r"([^{]*(?:\)|const)) \{.*", words))):
                continue
            found.setdefault(scopes[-1], []).append(body[1])
        pending = ""
    return found


if __name__ == "__main__":
    print(json.dumps({"python": python_names(), "flags": flags(), "cpp": cpp_declarations(sys.argv[1])}, indent=1))
