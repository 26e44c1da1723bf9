"""Lists what programs may be written against. `python surface.py INCLUDE_FOLDER` prints it as JSON."""

import contextlib
import importlib
import inspect
import io
import json
import re
import sys
from pathlib import Path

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
    return names


def flags():
    def help_of(*command):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([*command, "--help"])
        return text.getvalue()

    commands = re.findall(r"^    (\w+)", help_of(), re.MULTILINE)
    return {
        name: sorted(set(re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", help_of(name), re.MULTILINE))) for name in commands
    }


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
